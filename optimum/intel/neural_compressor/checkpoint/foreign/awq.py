"""The GEMM tensors of AutoAWQ.

qweight is int32 [inputs, outputs / 8], qzeros int32 [groups, outputs / 8], and scales [groups, outputs].
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ...weight import FLOAT_TYPES, QuantizedWeight, pack_bits, word_count
from .codes import assemble
from .gptq import read_layouts
from .layer import Format, Layout, StoredLayer, choose_layout, require

BITS = 4
# The nibble of a word that holds each of its eight outputs.
NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
STRAYS = {"scales": "it divides the output of an activation by scales of its own, which no layer here has"}


def awq_format(settings: Mapping[str, Any]) -> Format:
    for key in ("version", "format", "checkpoint_format"):
        require(settings, key, None, "gemm")
    if settings.get("backend") == "llm-awq":  # Its other values only choose a kernel.
        require(settings, "backend", "autoawq")
    early_names = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    return with_awq_tensors("AWQ", {**early_names, **settings})


def with_awq_tensors(name: str, settings: Mapping[str, Any]) -> Format:
    return Format(name, partial(_read, read_layouts(settings, (BITS,))), "qweight", ("qzeros", "scales"), STRAYS)


def _read(layouts: list[Layout], layer: StoredLayer) -> QuantizedWeight:
    outputs, inputs = layer.outputs, layer.inputs
    layout = choose_layout(layouts, layer, lambda each: layer.take("scales").shape[:1] == (each.groups(inputs),))
    groups, width = layout.groups(inputs), word_count(outputs, BITS)
    codes = _by_output(layer.take("qweight", (inputs, width), torch.int32))[:outputs]
    zero_points = _by_output(layer.take("qzeros", (groups, width), torch.int32))[:outputs]
    scales = layer.take("scales", (groups, outputs), *FLOAT_TYPES)
    return assemble(layout, inputs, pack_bits(codes, BITS), scales.T, zero_points)


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """int32 [columns, outputs / 8] to uint8 [outputs, columns]."""
    words = words.T.contiguous()
    return torch.stack([(words >> BITS * nibble & 15).to(torch.uint8) for nibble in NIBBLES], dim=1).flatten(0, 1)
