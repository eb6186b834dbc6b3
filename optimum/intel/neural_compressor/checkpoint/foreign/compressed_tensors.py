"""compressed-tensors as llm-compressor and others write it: integer weights, packed or a byte each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...weight import BITS, FLOAT_TYPES, WHOLE_ROW, QuantizedWeight, pack_bits, unpack_bits
from ..pickles import UnsupportedFile
from .codes import as_stream, assemble, words_for
from .layer import Format, Layout, StoredLayer, choose_layout, read_version, require, section, sections

FORMATS = (None, "pack-quantized", "int-quantized", "naive-quantized")
WEIGHT_PARTS = ("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx")
ACTIVATION_PARTS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
FIRST_WITHOUT_PADDING = (0, 18)


@dataclass(frozen=True)
class ConfigGroup:
    targets: list[str]
    layout: Layout
    is_symmetric: bool
    has_one_scale: bool
    is_ordered: bool


def compressed_tensors_format(settings: Mapping[str, Any]) -> Format:
    require(settings, "format", *FORMATS, "mixed-precision")
    require(settings, "quantization_status", None, "compressed", "frozen")
    require(section(settings, "sparsity_config"), "format", None, "dense")
    if settings.get("transform_config"):
        raise UnsupportedFile("it has a transform_config, which rotates the inputs of layers")
    described = sections(settings, "config_groups")
    groups = [_read_group(each) for each in described if each.get("weights")]
    rounds = any(each.get(kind) for each in described for kind in ("input_activations", "output_activations"))
    note = "its own rounding of activations is not used" if rounds or settings.get("kv_cache_scheme") else None
    read = partial(_read, groups, read_version(settings.get("version")) < FIRST_WITHOUT_PADDING)
    return Format("compressed-tensors", read, "weight_scale", (*WEIGHT_PARTS, *ACTIVATION_PARTS), note=note)


def _read_group(settings: Mapping[str, Any]) -> ConfigGroup:
    require(settings, "format", *FORMATS)
    weights, targets = section(settings, "weights"), settings.get("targets")
    require(weights, "type", None, "int")
    strategy = require(weights, "strategy", "group", "channel", "tensor")
    layout = Layout.read(weights.get("num_bits"), weights.get("group_size") if strategy == "group" else WHOLE_ROW, BITS)
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise ValueError(f"its config has targets={targets!r}")
    is_ordered = weights.get("actorder") in (True, "group", "dynamic")
    return ConfigGroup(targets, layout, bool(weights.get("symmetric", True)), strategy == "tensor", is_ordered)


def _candidates(groups: list[ConfigGroup], layer: StoredLayer) -> list[ConfigGroup]:
    """A name comes before a pattern, and that before a class. Targets may use names that the files don't."""
    try:
        by_pattern = [
            group
            for target, group in sorted(
                ((t, group) for group in groups for t in group.targets), key=lambda pair: pair[0]
            )
            if target.startswith("re:") and re.match(target.removeprefix("re:"), layer.name)
        ]
    except re.error as error:
        raise ValueError(f"a target of its config is no regular expression ({error})") from error
    by_name, by_class = (
        [group for group in groups if name in group.targets] for name in (layer.name, layer.class_name)
    )
    return (by_name or by_pattern or by_class)[:1] or groups


def _read(groups: list[ConfigGroup], is_early: bool, layer: StoredLayer) -> QuantizedWeight:
    if layer.class_name == "Conv1D":
        raise UnsupportedFile("it is a Conv1D, whose groups this format lays along the outputs")
    outputs, inputs = layer.outputs, layer.inputs
    is_packed = "weight_packed" in layer.tensors
    width = layer.take("weight_packed" if is_packed else "weight").shape[1:]

    def paddings(bits: int) -> list[bool]:
        """The shape tells, except in very narrow layers."""
        return [padded for padded in (is_early, not is_early) if width == (words_for(inputs, bits, padded),)]

    def fits(layout: Layout) -> bool:
        has_groups = (layer.take("weight_scale").shape[1:] or (1,)) == (layout.groups(inputs),)
        return has_groups and bool(paddings(layout.bits) or not is_packed)

    candidates = _candidates(groups, layer)
    layout = choose_layout([group.layout for group in candidates], layer, fits)
    group = next(each for each in candidates if (each.layout.bits, each.layout.size(inputs)) == layout)
    bits, shape = layout.bits, (outputs, layout.groups(inputs))
    padded = is_packed and paddings(bits)[0]

    def for_each_group(suffix: str, *dtypes: torch.dtype) -> torch.Tensor:
        if group.has_one_scale and layer.take(suffix).numel() == 1:
            return layer.take(suffix, tuple(layer.take(suffix).shape), *dtypes).reshape(1, 1).expand(shape)
        return layer.take(suffix, shape, *dtypes)

    if is_packed:
        stated = layer.take("weight_shape", (2,), torch.int64, torch.int32).tolist()
        if stated != [outputs, inputs]:
            raise ValueError(f"its shape is {stated}, but config.json makes it {[outputs, inputs]}")
        words = as_stream(layer.take("weight_packed", (outputs, *width), torch.int32), bits, inputs, padded)
    else:
        words = pack_bits(_unsigned(layer.take("weight", (outputs, inputs), torch.int8), bits), bits)
    if group.is_symmetric and "weight_zero_point" not in layer.tensors:
        zero_points = None
    elif layer.take("weight_zero_point").dtype == torch.int32:
        packed = layer.take("weight_zero_point", (words_for(outputs, bits, padded), shape[1]), torch.int32)
        zero_points = unpack_bits(as_stream(packed.T, bits, outputs, padded), bits, outputs).T
    else:
        zero_points = _unsigned(for_each_group("weight_zero_point", torch.int8), bits)
    group_of = layer.take("weight_g_idx") if group.is_ordered else layer.tensors.get("weight_g_idx")
    if group_of is not None and group_of.dtype == torch.int32 and bool((group_of == -1).all()):  # Never filled in.
        group_of = None
    return assemble(layout, inputs, words, for_each_group("weight_scale", *FLOAT_TYPES), zero_points, group_of)


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    codes = values.view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        raise ValueError(f"it has values that {bits} bits can't hold")
    return codes
