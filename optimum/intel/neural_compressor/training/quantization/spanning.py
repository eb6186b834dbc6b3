"""Int8 weights, on a grid that spans them as they are at each step."""

from typing import Any

import torch
from torch import nn

from ...algorithms.grid import Grid, find_grid
from ...weight import QuantizedWeight, Scheme


class SpanningRounder(nn.Module):
    """It takes weights as [..., outputs, inputs], and has no state."""

    def __init__(self, scheme: Scheme, scale_dtype: torch.dtype, per_tensor: bool) -> None:
        super().__init__()
        self.scheme, self.scale_dtype, self.per_tensor = scheme, scale_dtype, per_tensor

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return _Round.apply(weight, self)

    def keep(self, outputs: torch.Tensor | None, inputs: torch.Tensor | None) -> None:
        """A cut changes nothing here."""

    def quantize(self, matrices: list[torch.Tensor]) -> list[QuantizedWeight]:
        """What `forward` gives, as codes and scales."""
        weights = []
        for matrix in matrices:
            codes, grid = self._codes(matrix)
            scales, zeros = (part.expand(len(matrix), 1).contiguous() for part in grid)
            codes = codes.reshape(matrix.shape)
            weights.append(QuantizedWeight.from_codes(self.scheme, codes, scales.to(self.scale_dtype), zeros))
        return weights

    def _codes(self, weight: torch.Tensor) -> tuple[torch.Tensor, Grid]:
        groups = weight.float().reshape(-1, 1, weight.shape[-2:].numel() if self.per_tensor else weight.shape[-1])
        grid = find_grid(groups, self.scheme, self.scale_dtype, None)
        return grid.codes(groups, self.scheme), grid


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, rounder: SpanningRounder) -> torch.Tensor:
        codes, grid = rounder._codes(weight)
        return codes.sub_(grid.zeros[..., None]).mul_(grid.scales[..., None]).reshape(weight.shape).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
