"""Loads an int8 folder of optimum-intel 1.x as one of our quantized models."""

import copy
import json
import re
import shlex
from pathlib import Path
from typing import Any

import torch
from transformers.utils import CONFIG_NAME

from ..checkpoint.foreign.optimum_intel_1 import OldWeights, read_old_weights
from ..checkpoint.pickles import UnsupportedFile, read_state
from ..checkpoint.provenance import note_unused
from ..checkpoint.report import LayerRecord, Report
from ..checkpoint.weight_files import renamer, spellings
from ..configuration.post_training import PostTrainingQuantConfig
from ..conversion.int8.group import WORDS
from ..conversion.sites import NARROWEST_TABLE, Site, find_sites
from ..data.tokenizer import find_tokenizer
from ..integrations.hf_quantizer import finish_quantized
from ..kernels.backends import pack
from ..nn.layers import find_holder, install, parameters_with_names
from ..nn.tensor import MatrixTensor
from ..notices import say_once
from ..weight import Rounding, is_finite
from .assembly import Build, build_with_blanks, settle_ties

METHOD = "Neural Compressor"
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def load_old(name: str, path: Path, config: Any, build: Build, hub_options: dict[str, Any]) -> Any:
    try:
        old = read_old_weights(read_state(path))
    except UnsupportedFile as error:
        raise ValueError(f"{name} can't be loaded: {error}. Make it anew: {_command(name, path)}") from error
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error
    quantized = old.linears | old.tables
    if config.dtype == torch.int8 and old.approach is None:
        raise ValueError(f"{name} is int8, but {path.name} has no recipe. Make it anew: {_command(name, path)}")

    config = copy.deepcopy(config)
    for leftover in ("backend", "framework", "torchscript"):
        vars(config).pop(leftover, None)
    if old.approach:
        config.dtype = torch.float32
    shapes = {key: (each.outputs, each.inputs) for key, each in quantized.items()}
    model = build_with_blanks(name, config, old.floats, shapes, build, hub_options)
    report = Report(float_bytes=sum(parameter.nbytes for parameter in model.parameters()))
    _install_all(name, model, old)
    for key, parameter in model.named_parameters():
        if not isinstance(parameter, MatrixTensor) and not is_finite(parameter.detach()):
            raise ValueError(f"{name} is damaged: {key} holds NaN or infinity, or is quantized in an unknown way.")
    if not any(isinstance(parameter, MatrixTensor) for parameter in model.parameters()):
        if old.approach:
            say_once(f"{name} has no int8 layer, and runs as float32. To quantize it: {_command(name, path)}")
        return model
    report.layers = [_record(site, old.is_static) for site in find_sites(model, convolutions=True)]
    approach = "static" if old.is_static else "dynamic"
    return finish_quantized(
        model, PostTrainingQuantConfig(approach=approach), report, find_tokenizer(name, **hub_options)
    )


def _install_all(source: str, model: Any, old: OldWeights) -> None:
    own = {name: names for _, names in parameters_with_names(model) for name in names}
    rename = renamer(model)
    matched, kinds = {}, {NUMBER.sub("", name) for name in own}
    for stored_name in old.linears | old.tables:
        names = spellings(model, rename(stored_name))
        if name := next((each for each in names if each in own), None):
            matched[name] = stored_name
        elif any(NUMBER.sub("", each) in kinds for each in names):
            raise ValueError(f"{source} is damaged: it stores {stored_name}, but config.json has fewer layers.")
        else:  # A head of another task.
            note_unused(model, [stored_name])
    for name, stored_name in matched.items():
        holders = [find_holder(model, each) for each in own[name] if each == name or each not in matched]
        if (table := old.tables.get(stored_name)) is None:
            weight = old.linears[stored_name]
            rounding = Rounding.TOKEN if weight.input_scales.scale is None else Rounding.STATIC
            install(MatrixTensor([pack(weight, rounding=rounding)], model.dtype), holders)
        elif table.inputs < NARROWEST_TABLE:
            install(table.dequantize().to(model.dtype), holders)
        else:
            install(MatrixTensor([pack(table, is_table=True)], model.dtype), holders)
    settle_ties(model)


def _record(site: Site, is_static: bool) -> LayerRecord:
    if not isinstance(site.weight, MatrixTensor):
        return LayerRecord(site.name, note=site.why_float or "the old folder has no int8 matrix for it")
    matrix: Any = site.weight.matrices[0]
    if matrix.is_table:
        return LayerRecord(site.name, str(matrix.scheme), METHOD)
    note = "the old folder has no scale for its inputs" if is_static and matrix.rounding == Rounding.TOKEN else None
    return LayerRecord(site.name, f"{matrix.scheme}, {WORDS[matrix.rounding]}", METHOD, note)


def _command(name: str, path: Path) -> str:
    try:  # Reading a config replaces the name that is in its file.
        source = json.loads(path.with_name(CONFIG_NAME).read_bytes())["_name_or_path"]
    except (OSError, ValueError, KeyError):
        source = None
    source = source if isinstance(source, str) and source not in ("", name) else "FLOAT_MODEL"
    return f"optimum-cli inc quantize -m {shlex.quote(source)} -o NEW_FOLDER"
