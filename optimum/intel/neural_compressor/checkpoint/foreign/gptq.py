"""The tensors of AutoGPTQ, GPTQModel and Optimum, which auto-round and Neural Compressor write too.

qweight is int32 [inputs * bits / 32, outputs], qzeros int32 [groups, outputs * bits / 32], scales [groups, outputs].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...weight import FLOAT_TYPES, QuantizedWeight
from .codes import as_stream, assemble, words_for
from .layer import Format, Layout, StoredLayer, choose_layout, require, section, sections
from .zero_points import Convention, convention_of, exact

# GPTQModel stores 5 to 7 bits in planes, with the same shapes.
WIDTHS = (2, 3, 4, 8)
FLOAT_WIDTHS = (16, 32)
PARTS = ("qzeros", "scales", "g_idx")


@dataclass(frozen=True)
class GptqTensors:
    layouts: list[Layout]
    convention: Convention
    # The config says these of every layer.
    is_symmetric: bool = False
    is_ordered: bool = False
    padded: bool = False

    def __call__(self, layer: StoredLayer) -> QuantizedWeight:
        outputs, inputs = layer.outputs, layer.inputs
        stored = layer.take("qweight").shape[:1], layer.take("scales").shape[:1]
        layout = choose_layout(
            self.layouts,
            layer,
            lambda each: stored == ((words_for(inputs, each.bits, self.padded),), (each.groups(inputs),)),
        )
        bits, groups = layout.bits, layout.groups(inputs)
        words = layer.take("qweight", (words_for(inputs, bits, self.padded), outputs), torch.int32)
        scales = layer.take("scales", (groups, outputs), *FLOAT_TYPES)
        zeros = layer.take("qzeros", (groups, words_for(outputs, bits, self.padded)), torch.int32)
        zero_points = self._zero_points(as_stream(zeros, bits, outputs, self.padded), bits, outputs)
        words = as_stream(words.T, bits, inputs, self.padded)
        group_of = layer.take("g_idx") if self.is_ordered and groups > 1 else layer.tensors.get("g_idx")
        return assemble(layout, inputs, words, scales.T, zero_points.T, group_of)

    def _zero_points(self, words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
        values = self.convention(words, bits, outputs)
        if bits == 3 and outputs > 32 and not values[:, 32:].any():
            raise ValueError("only 32 of its outputs have zero points, as GPTQModel 1.8 and 1.9 wrote them at 3 bits")
        if self.is_symmetric and (first := int(values[0, 0])) != 2 ** (bits - 1) and bool((values == first).all()):
            raise ValueError(
                f"its symmetric zero points are all {first}, so its config names the wrong version of GPTQ"
            )
        return values


def gptq_format(settings: Mapping[str, Any]) -> Format:
    require(settings, "is_marlin_format", None, False)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    if require(settings, key, None, "gptq", "gptq_v2") == "gptq_v2":
        return with_gptq_tensors("GPTQ v2", settings, is_exact=True)
    return with_gptq_tensors("GPTQ", settings)


def with_gptq_tensors(name: str, settings: Mapping[str, Any], is_exact: bool = False) -> Format:
    """`is_exact` says that zero points are stored as they are, as in version 2."""
    layouts, schemes = read_layouts(settings, WIDTHS), _schemes(settings)
    is_symmetric = all(each.get("sym") is True for each in schemes)
    is_static = settings.get("static_groups") or section(settings, "meta").get("static_groups")
    is_ordered = not is_static and all(each.get("desc_act") is True for each in schemes)
    convention = exact if is_exact else convention_of(settings)
    return Format(name, GptqTensors(layouts, convention, is_symmetric, is_ordered), "qweight", PARTS)


def read_layouts(settings: Mapping[str, Any], widths: tuple[int, ...]) -> list[Layout]:
    """The default and the overrides, in the words that GPTQModel, AutoAWQ and auto-round share."""
    schemes = _schemes(settings)
    for scheme in schemes:
        require(scheme, "data_type", None, "int", "int_sym", "int_asym")
        require(scheme, "pack_dtype", None, "int32")
        require(scheme, "act_bits", None, *FLOAT_WIDTHS)
        for addition in ("rotation", "rotation_config", "spinquant_config", "adapter"):
            require(scheme, addition, None, {})
    return [Layout.read(scheme.get("bits"), scheme.get("group_size"), widths) for scheme in schemes]


def _schemes(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    overrides = [*sections(settings, "dynamic"), *sections(settings, "extra_config")]
    return [dict(settings), *({**settings, **each} for each in overrides if each.get("bits") not in FLOAT_WIDTHS)]
