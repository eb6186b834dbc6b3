"""Loads an int8 folder of optimum-intel 1.x as one of our quantized models, and any other state dict."""

import re
import shlex
from pathlib import Path
from typing import Any

import torch
from transformers.utils import CONFIG_NAME

from ..checkpoint.foreign.optimum_intel_1 import OldWeights, read_old_weights
from ..checkpoint.limits import check_size
from ..checkpoint.ownership import read_object
from ..checkpoint.pickles import blaming_files, read_state
from ..checkpoint.report import LayerRecord, Report
from ..checkpoint.weight_files import match_names, renamer, spellings
from ..configuration.post_training import PostTrainingQuantConfig
from ..conversion.int8.input_group import WORDS
from ..conversion.model.targets import NARROWEST_TABLE, Target, find_targets
from ..data.tokenizer import find_tokenizer
from ..integrations.hf_quantizer import finish_quantized
from ..kernels.backends import pack
from ..nn.tensor import MatrixTensor
from ..notices import say_once
from ..weight import Rounding, is_finite
from .architecture import build_empty
from .assembly import assemble
from .classify import SavedModel

METHOD = "Neural Compressor"
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def load_pickle(saved: SavedModel) -> Any:
    name, path, (config, options) = saved.name, saved.file.path, saved.config_with_options()
    if not saved.architecture:
        raise ValueError(f"{path.name} of {name} can't be loaded into a model that brings its own code.")
    command = _command(name, path)
    with blaming_files(name, "loaded", f" Make it anew: {command}"):
        old = read_old_weights(read_state(path))
    if config.dtype == torch.int8 and old.approach is None:
        raise ValueError(f"{name} is int8, but {path.name} has no recipe. Make it anew: {command}")
    for leftover in ("backend", "framework", "torchscript"):
        vars(config).pop(leftover, None)
    if old.approach:
        config.dtype = torch.float32

    empty = build_empty(saved.architecture, config)
    with blaming_files(name, "loaded"):
        floats, weights = _pack(old)
        check_size(empty, sum(tensor.numel() for tensor in (floats | weights).values()), set())
        _check_depth(empty, weights)
    model = assemble(saved, saved.architecture, config, floats, weights, **options)
    for key, parameter in model.named_parameters():
        if not isinstance(parameter, MatrixTensor) and not is_finite(parameter.detach()):
            raise ValueError(f"{name} is damaged: {key} holds NaN or infinity, or is quantized in an unknown way.")
    if not any(isinstance(parameter, MatrixTensor) for parameter in model.parameters()):
        if old.approach:
            say_once(f"{name} has no int8 layer, and runs as float32. To quantize it: {command}")
        return model
    layers = [_record(target, old.is_static) for target in find_targets(model, convolutions=True)]
    report = Report(model.dtype.itemsize * model.num_parameters(), layers)
    wanted = PostTrainingQuantConfig(approach="static" if old.is_static else "dynamic")
    return finish_quantized(model, wanted, report, find_tokenizer(name, **saved.hub_options))


def _pack(old: OldWeights) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The float tensors, and the packed ones."""
    floats, matrices = dict(old.floats), {}
    for key, weight in old.linears.items():
        matrices[key] = pack(weight, rounding=Rounding.TOKEN if weight.input_scales.scale is None else Rounding.STATIC)
    for key, table in old.tables.items():
        if table.inputs < NARROWEST_TABLE:
            floats[key] = table.dequantize()
        else:
            matrices[key] = pack(table, is_table=True)
    return floats, {key: MatrixTensor([matrix], torch.float32) for key, matrix in matrices.items()}


def _check_depth(empty: Any, weights: dict[str, torch.Tensor]) -> None:
    """A weight that has no place is a head of another task, unless the model has its like in another layer."""
    kinds, rename = {NUMBER.sub("", name) for name in empty.state_dict()}, renamer(empty)
    for key in sorted(weights.keys() - match_names(empty, weights).keys()):
        if any(NUMBER.sub("", name) in kinds for name in spellings(empty, rename(key))):
            raise ValueError(f"it stores {key}, but config.json has fewer layers")


def _record(target: Target, is_static: bool) -> LayerRecord:
    if not isinstance(target.weight, MatrixTensor):
        return LayerRecord(target.name, note=target.why_float or "the old folder has no int8 matrix for it")
    matrix: Any = target.weight.matrices[0]
    if matrix.is_table:
        return LayerRecord(target.name, str(matrix.scheme), METHOD)
    note = "the old folder has no scale for its inputs" if is_static and matrix.rounding == Rounding.TOKEN else None
    return LayerRecord(target.name, f"{matrix.scheme}, {WORDS[matrix.rounding]}", METHOD, note)


def _command(name: str, path: Path) -> str:
    source = read_object(path.with_name(CONFIG_NAME)).get("_name_or_path")  # A loaded config has the folder's name.
    source = source if isinstance(source, str) and source not in ("", name) else "FLOAT_MODEL"
    return f"optimum-cli inc quantize -m {shlex.quote(source)} -o NEW_FOLDER"
