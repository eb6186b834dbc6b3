"""A weight whose inputs are multiplied first, on a back end that does not do that itself."""

from dataclasses import replace

import torch

from ..weight import InputScales, QuantizedWeight
from .matrix import PackedMatrix, WrappedMatrix


class ScaledMatrix(WrappedMatrix):
    def __init__(self, inner: PackedMatrix, multipliers: torch.Tensor) -> None:
        super().__init__(inner, multipliers)
        self.multipliers, self.input_scales = multipliers, InputScales(multipliers)

    def arranged(self, x: torch.Tensor) -> torch.Tensor:
        return (x * self.multipliers).to(x.dtype)

    def restored(self, columns: torch.Tensor) -> torch.Tensor:
        return columns * self.multipliers

    def unpack(self) -> QuantizedWeight:
        return replace(self.inner.unpack(), input_scales=self.input_scales.to("cpu"))
