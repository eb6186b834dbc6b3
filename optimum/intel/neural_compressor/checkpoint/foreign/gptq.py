"""The tensors of AutoGPTQ, GPTQModel and Optimum, which auto-round and Neural Compressor write too.

qweight is int32 [inputs * bits / 32, outputs], qzeros int32 [groups, outputs * bits / 32], scales [groups, outputs].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from ...notices import say_once
from ...weight import FLOAT_TYPES, QuantizedWeight, unpack_bits
from .codes import as_stream, assemble, words_for
from .layer import Format, Layout, StoredLayer, choose_layout, require, section, sections

# GPTQModel stores 5 to 7 bits in planes, with the same shapes.
WIDTHS = (2, 3, 4, 8)
FLOAT_WIDTHS = (16, 32)
PARTS = ("qzeros", "scales", "g_idx")


class Zeros(Enum):
    """Version 1 stores one less than the zero point, and tools differ in what they make of 0."""

    EXACT = auto()
    WRAPPED = auto()  # It becomes the highest code.
    BORROWED = auto()  # One subtraction for a whole word: it also takes one from its neighbour.
    UNKNOWN = auto()  # Read as WRAPPED.


@dataclass(frozen=True)
class GptqTensors:
    layouts: list[Layout]
    zeros: Zeros
    is_symmetric: bool = False  # The config says so of every layer.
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
        return assemble(layout, inputs, words, scales.T, zero_points.T, layer.tensors.get("g_idx"))

    def _zero_points(self, words: torch.Tensor, bits: int, outputs: int) -> torch.Tensor:
        if self.zeros == Zeros.BORROWED and 32 % bits == 0:
            ones = sum(1 << shift for shift in range(0, 32, bits))
            values = unpack_bits((words.long() + ones).int(), bits, outputs)
        else:
            values = unpack_bits(words, bits, outputs) + int(self.zeros != Zeros.EXACT) & 2**bits - 1
        if self.zeros == Zeros.UNKNOWN and not values.all():
            say_once(
                "this GPTQ model has zero points of 0, which each tool stores in its own way, and does not name its "
                "tool. Those beside them may be off by one: compare it with the float model (optimum-cli inc evaluate)."
            )
        if self.is_symmetric and any(bool((values == 2 ** (bits - 1) + step).all()) for step in (-1, 1)):
            raise ValueError("its zero points are all off by one, so its config names the wrong version of GPTQ")
        return values


def gptq_format(settings: Mapping[str, Any]) -> Format:
    require(settings, "is_marlin_format", None, False)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    if require(settings, key, None, "gptq", "gptq_v2") == "gptq_v2":
        name, zeros = "GPTQ v2", Zeros.EXACT
    else:
        is_gptqmodel = "gptqmodel" in str(section(settings, "meta").get("quantizer")).lower()
        name, zeros = "GPTQ", Zeros.BORROWED if is_gptqmodel else Zeros.UNKNOWN
    return with_gptq_tensors(name, settings, zeros)


def with_gptq_tensors(name: str, settings: Mapping[str, Any], zeros: Zeros) -> Format:
    is_symmetric = all(each.get("sym") is True for each in _schemes(settings))
    return Format(name, GptqTensors(read_layouts(settings, WIDTHS), zeros, is_symmetric), "qweight", PARTS)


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
