"""From another tool's codes and groups to ours. No value changes."""

import math

import torch

from ...weight import (
    FALLBACK_GROUP_SIZES,
    WHOLE_ROW,
    QuantizedWeight,
    Scheme,
    check_tensor,
    is_finite,
    pack_bits,
    unpack_bits,
    word_count,
)
from ..pickles import UnsupportedFile
from .layer import Layout


def words_for(count: int, bits: int, padded: bool) -> int:
    """A `padded` word holds whole values only, which leaves bits unused at 3, 5 and 6."""
    return -(-count // (32 // bits)) if padded else word_count(count, bits)


def as_stream(words: torch.Tensor, bits: int, count: int, padded: bool) -> torch.Tensor:
    """int32 [rows, words], as `pack_bits` writes them."""
    if not padded or 32 % bits == 0:
        return words.contiguous()
    fields = [(words >> shift & 2**bits - 1).to(torch.uint8) for shift in range(0, 33 - bits, bits)]
    return pack_bits(torch.stack(fields, dim=-1).flatten(1)[:, :count].contiguous(), bits)


def assemble(
    layout: Layout,
    inputs: int,
    words: torch.Tensor,  # int32 [outputs, words]
    scales: torch.Tensor,  # [outputs, groups]
    zero_points: torch.Tensor | None,  # uint8 [outputs, groups]
    group_of: torch.Tensor | None = None,  # [inputs]
) -> QuantizedWeight:
    bits, size = layout.bits, layout.size(inputs)
    if not is_finite(scales):
        raise ValueError("its scales hold NaN or infinity")
    if zero_points is not None and bool((zero_points == 2 ** (bits - 1)).all()):
        zero_points = None
    if (order := None if group_of is None else _input_order(group_of, inputs, size)) is not None:
        words = pack_bits(unpack_bits(words, bits, inputs).gather(1, order.expand(len(words), -1)), bits)
    ours = _our_group_size(size, inputs)
    # A short last group, or a size that no kernel has, becomes smaller groups that repeat its scale.
    source = torch.arange(0, inputs, inputs if ours == WHOLE_ROW else ours) // size
    return QuantizedWeight(
        Scheme(bits, ours, zero_points is None),
        inputs,
        words,
        scales[:, source].contiguous(),
        None if zero_points is None else zero_points[:, source].contiguous(),
        input_order=None if order is None else order.int(),
    )


def _input_order(group_of: torch.Tensor, inputs: int, size: int) -> torch.Tensor | None:
    """The inputs by their groups, or None if they are so already."""
    check_tensor("the groups of its inputs (g_idx)", group_of, (inputs,), torch.int32, torch.int64)
    in_order, (groups, order) = torch.arange(inputs) // size, group_of.long().sort(stable=True)
    if not torch.equal(groups, in_order):
        raise ValueError(f"its g_idx does not give {size} inputs to each of the groups 0 to {int(in_order[-1])}")
    return None if torch.equal(group_of.long(), in_order) else order


def _our_group_size(size: int, inputs: int) -> int:
    if size == inputs:
        return WHOLE_ROW
    common = math.gcd(size, inputs)
    if common % 32 == 0:
        return common
    if smaller := next((each for each in FALLBACK_GROUP_SIZES if common % each == 0), None):
        return smaller
    raise UnsupportedFile(f"it has {inputs} inputs in groups of {size}, and both must be multiples of 8")
