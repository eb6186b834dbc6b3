"""Saving a quantized model."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..nn.layers import parameters_with_names
from ..nn.tensor import MatrixTensor
from ..weight import Rounding, Scheme
from .checksums import BLANK, add_checksums
from .folder import write_json
from .manifest import OUR_KEY, Kind, Manifest, describe, key_prefix
from .report import Report
from .tensors import to_tensors


def write_weights_and_config(
    model: Any, folder: Path, options: dict[str, Any], report: Report | None, max_shard_size: int | str
) -> dict[str, Any]:
    """Returns what inc_config.json says of them."""
    config = copy.deepcopy(model.config)
    config.quantization_config = describe_model(model, options)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)  # The name that the source gave its weights.
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    write_tensors(model, folder, max_shard_size)
    summary = getattr(model, "inc_config", None)
    facts = {part: getattr(summary, part, {}) for part in ("quantization", "pruning", "distillation")}
    facts["quantization"] = facts["quantization"] | options
    facts["format_version"] = config.quantization_config[OUR_KEY]["format_version"]
    return facts | {"report": report and report.to_dict()}


def describe_model(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    manifest = Manifest(options, {})
    targets: dict[tuple[Scheme, bool], list[str]] = {}
    obstacle = None
    for weight, names in _quantized_parameters(model):
        matrix = weight.matrices[0]
        smoothed, static = matrix.input_scales.multipliers is not None, matrix.rounding == Rounding.STATIC
        kind = Kind(
            matrix.scheme,
            weight.transposed,
            matrix.is_table,
            matrix.rounding,
            smoothed,
            weight.window,
            matrix.is_ordered,
        )
        manifest.weights[names[0]] = kind
        targets.setdefault((matrix.scheme, static), []).extend(name.removesuffix(".weight") for name in names)
        if weight.stacked:
            obstacle = "fused experts"
        elif matrix.is_ordered:
            obstacle = "act-order"
        elif weight.transposed:
            obstacle = "Conv1D layers"
        elif weight.window or smoothed:
            obstacle = "int8 convolutions" if weight.window else "smoothed inputs"
        elif (matrix.scheme.bits < 8 or static) and (matrix.is_table or len(names) > 1):
            obstacle = "packed embeddings or shared layers"
    return describe(manifest, targets, obstacle)


def _quantized_parameters(model: nn.Module) -> list[tuple[Any, list[str]]]:
    """The first name holds the codes. Transformers looks for those of a tied weight under the one that it ties to."""
    tied = getattr(model, "all_tied_weights_keys", {})
    found = [(weight, names) for weight, names in parameters_with_names(model) if isinstance(weight, MatrixTensor)]
    return [(weight, sorted(names, key=tied.__contains__)) for weight, names in found]


def _stored_tensors(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """A few at a time, since the quantized ones are unpacked for it."""
    for weight, (name, *other_names) in _quantized_parameters(model):
        for index, matrix in enumerate(weight.matrices):
            expert = index if weight.stacked else None
            parts = to_tensors(matrix.unpack())
            tensors = {f"{key_prefix(name, expert)}.{suffix}": tensor for suffix, tensor in parts.items()}
            # Transformers alone ties only the codes. It can't load tied weights of fewer bits at all.
            for other in other_names if matrix.scheme.bits == 8 else ():
                shared = parts.keys() & {"weight_scale", "weight_zero_point"}
                tensors |= {f"{key_prefix(other, expert)}.{suffix}": parts[suffix].clone() for suffix in sorted(shared)}
            yield tensors
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        source = getattr(model, "all_tied_weights_keys", {}).get(name)
        if not isinstance(tensor, MatrixTensor) and not (source and state.get(source) is tensor):
            # Whatever else shares memory is small, and safetensors refuses it.
            copied = tensor.dim() < 2 or sum(other is tensor for other in state.values()) > 1
            yield {name: (tensor.detach().clone() if copied else tensor.detach()).contiguous()}


def write_tensors(model: Any, folder: Path, max_shard_size: int | str) -> None:
    """Only one shard is in memory at a time."""
    shapes = {name: tensor.to("meta") for tensors in _stored_tensors(model) for name, tensor in tensors.items()}
    shards = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    filling: dict[str, dict[str, torch.Tensor]] = {}
    for tensors in _stored_tensors(model):
        for name, tensor in tensors.items():
            file_name = shards.tensor_to_filename[name]
            filling.setdefault(file_name, {})[name] = tensor
            if len(filling[file_name]) == len(shards.filename_to_tensors[file_name]):
                try:
                    save_file(filling.pop(file_name), folder / file_name, metadata={"format": "pt"} | BLANK)
                except SafetensorError as error:
                    raise OSError(f"{file_name} can't be written: {error}") from error
    add_checksums([folder / name for name in shards.filename_to_tensors])
    if shards.is_sharded:
        write_json(
            folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        )
