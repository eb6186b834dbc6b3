"""A weight whose columns are in another order than its inputs, on any back end."""

from dataclasses import replace
from typing import Any

import torch

from ..weight import QuantizedWeight, in_input_order
from .matrix import PackedMatrix

SHARED_FACTS = ("name", "device", "outputs", "inputs", "scheme", "scale_dtype", "input_scales", "rounding", "is_table")


class OrderedMatrix(PackedMatrix):
    """`inner` holds the columns as they are stored, and is given the inputs in that order."""

    def __init__(self, inner: PackedMatrix, order: torch.Tensor) -> None:
        vars(self).update({name: getattr(inner, name) for name in SHARED_FACTS})
        self.inner, self.order, self.nbytes = inner, order.contiguous(), inner.nbytes + order.nbytes
        self.is_ordered = True

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if x.shape[-1:] != (self.inputs,):
            raise ValueError(f"A quantized layer of {self.inputs} inputs was given a tensor of shape {list(x.shape)}.")
        return self.inner.linear(x.gather(-1, self.order.to(x.device, torch.int64).expand(x.shape)), bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return in_input_order(self.inner.rows(ids), self.order)

    def dequantize(self) -> torch.Tensor:
        return in_input_order(self.inner.dequantize(), self.order)

    def unpack(self) -> QuantizedWeight:
        return replace(self.inner.unpack(), input_order=self.order.cpu())

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedMatrix, (self.inner, self.order)
