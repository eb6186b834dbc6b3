"""The weight-only folders of Neural Compressor 3 and optimum-intel 1.27: GPTQ's tensors, whatever the method."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from ...weight import BITS, FLOAT_TYPES, InputScales, QuantizedWeight
from ..pickles import UnsupportedFile
from .gptq import PARTS, GptqTensors
from .layer import Format, Layout, StoredLayer, require, section
from .zero_points import wrapped

FP8_SCALE = "scale_bf16_to_fp8"
INTEGERS = {"int": None} | {f"int{bits}": bits for bits in BITS}
# AWQ and TEQ put a layer whose scales they did not fold inside a module that multiplies by them.
MULTIPLIERS, INNER = "input_scale", ".linear"
STRAYS = {MULTIPLIERS: "AWQ or TEQ left scales on the inputs of a layer that stays float"}


def is_neural_compressors(settings: Mapping[str, Any], keys: Collection[str]) -> bool:
    """It calls its methods gptq and awq too."""
    has_marks = "weight_dtype" in settings or any(key.endswith(FP8_SCALE) for key in keys)
    return has_marks and str(settings.get("quant_method")).lower() in ("gptq", "awq")


def neural_compressor_format(settings: Mapping[str, Any]) -> Format:
    require(settings, "weight_dtype", None, "int4_clip", "int4_fullrange", *INTEGERS)
    return _format([Layout.read(settings.get("bits"), settings.get("group_size"), BITS)])


def per_layer_format(settings: Mapping[str, Any]) -> Format:
    """From a qconfig.json, which has {method: options} for each layer."""
    layouts = []
    for methods in (section(settings, layer) for layer in settings):
        for method in methods:
            require({"method": method}, "method", "rtn", "gptq", "awq", "teq", "autoround")
            options = section(methods, method)
            if options.get("dtype") not in ("fp32", "fp16", "bf16"):
                bits = INTEGERS[require(options, "dtype", *INTEGERS)] or options.get("bits")
                layouts.append(Layout.read(bits, options.get("group_size"), BITS))
    return _format(layouts)


def _format(layouts: list[Layout]) -> Format:
    read_tensors = GptqTensors(layouts, wrapped, padded=True)

    def read(layer: StoredLayer) -> QuantizedWeight:
        tensors = dict(layer.tensors)
        if FP8_SCALE in tensors and tensors[FP8_SCALE].any():
            raise UnsupportedFile(f"it was quantized by way of fp8, and has a {FP8_SCALE}")
        if "g_idx" in tensors and not layer.take("g_idx", (layer.inputs,), torch.int32).any():
            del tensors["g_idx"]  # Without act-order, it is never filled in.
        weight = read_tensors(replace(layer, tensors=tensors))
        if MULTIPLIERS not in tensors:
            return weight
        multipliers = layer.take(MULTIPLIERS, (layer.inputs,), *FLOAT_TYPES).to(torch.float32, copy=True)
        return replace(weight, input_scales=InputScales(multipliers))

    return Format("Neural Compressor", read, "qweight", (*PARTS, FP8_SCALE, MULTIPLIERS), STRAYS, renames=_unwrapped)


def _unwrapped(keys: Collection[str]) -> dict[str, str]:
    renamed = {}
    for key in keys:
        module, _, suffix = key.rpartition(".")
        if (outer := module.removesuffix(INNER)) != module and f"{outer}.{MULTIPLIERS}" in keys:
            renamed[key] = f"{outer}.{suffix}"
    return renamed
