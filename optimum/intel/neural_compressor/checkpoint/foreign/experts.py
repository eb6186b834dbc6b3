"""Other tools store each expert's layers apart. A model here holds them as one weight."""

from dataclasses import replace

import torch

from ...weight import QuantizedWeight
from ..pickles import UnsupportedFile


def join_experts(experts: list[list[QuantizedWeight]]) -> list[QuantizedWeight]:
    """One weight for each list of stretches of outputs, all of one kind."""
    every = [part for parts in experts for part in parts]
    if len({(part.scheme.bits, part.scheme.group_size, part.scales.dtype) for part in every}) > 1:
        raise UnsupportedFile("its experts differ in bits or group size")
    if any(part.input_scales.multipliers is not None for part in every):
        raise UnsupportedFile("its experts have scales on their inputs")
    scheme = replace(every[0].scheme, symmetric=all(part.scheme.symmetric for part in every))
    is_ordered = any(part.input_order is not None for part in every)
    joined = []
    for parts in experts:
        order, *others = map(_order, parts)
        if not all(torch.equal(order, other) for other in others):
            raise UnsupportedFile("the gate and up layers of an expert take their inputs in different orders")
        joined.append(
            QuantizedWeight(
                scheme,
                parts[0].inputs,
                torch.cat([part.words for part in parts]),
                torch.cat([part.scales for part in parts]),
                None if scheme.symmetric else torch.cat([_zero_points(part) for part in parts]),
                input_order=order if is_ordered else None,
            )
        )
    return joined


def _order(weight: QuantizedWeight) -> torch.Tensor:
    return torch.arange(weight.inputs, dtype=torch.int32) if weight.input_order is None else weight.input_order


def _zero_points(weight: QuantizedWeight) -> torch.Tensor:
    if weight.zero_points is None:
        return torch.full(weight.scales.shape, weight.scheme.middle_code, dtype=torch.uint8)
    return weight.zero_points
