"""A weight whose columns are in another order than its inputs, on any back end."""

from dataclasses import replace

import torch

from ..weight import QuantizedWeight, in_input_order
from .matrix import PackedMatrix, WrappedMatrix


class OrderedMatrix(WrappedMatrix):
    """`inner` holds the columns as they are stored, and is given the inputs in that order."""

    def __init__(self, inner: PackedMatrix, order: torch.Tensor) -> None:
        super().__init__(inner, order)
        self.order, self.is_ordered = order.contiguous(), True

    def arranged(self, x: torch.Tensor) -> torch.Tensor:
        return x.gather(-1, self.order.to(x.device, torch.int64).expand(x.shape))

    def restored(self, columns: torch.Tensor) -> torch.Tensor:
        return in_input_order(columns, self.order)

    def unpack(self) -> QuantizedWeight:
        return replace(self.inner.unpack(), input_order=self.order.cpu())
