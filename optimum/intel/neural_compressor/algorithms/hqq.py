"""Half-quadratic quantization (Badri and Shaji, 2023), which needs no data.

It fits each group's grid to the weights under a norm that forgives a few large errors. The original moves the zero
point by fractions of a step, which whole zero points can't hold, so the same iteration moves the scale here.
"""

from dataclasses import dataclass

import torch

from ..weight import QuantizedWeight, Scheme
from .grid import Grid, find_grid, row_slices

# The authors' values: the p of the norm, and the penalty that ties the two halves of the problem, with its growth.
NORM, PENALTY, PENALTY_GROWTH = 0.7, 10.0, 1.01


@dataclass(frozen=True)
class HqqOptions:
    steps: int = 20


def hqq(weight: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype, options: HqqOptions) -> QuantizedWeight:
    """`weight` is [outputs, inputs], of any float type. No group ends with more absolute error than plain rounding."""
    codes, scales, zeros = [], [], []
    for part in row_slices(weight):
        groups = part.float().unflatten(1, (scheme.groups(weight.shape[1]), -1))
        grid = _fit(groups, scheme, scale_dtype, options.steps)
        codes.append(grid.codes(groups, scheme).flatten(1).to(torch.uint8))
        scales.append(grid.scales.to(scale_dtype))
        zeros.append(grid.zeros)
    return QuantizedWeight.from_codes(scheme, torch.cat(codes), torch.cat(scales), torch.cat(zeros))


def _fit(groups: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype, steps: int) -> Grid:
    scales, zeros = find_grid(groups, scheme, scale_dtype, None)
    best, least = scales, torch.full_like(scales, torch.inf)
    for step in range(steps + 1):
        levels = Grid(scales, zeros).codes(groups, scheme).sub_(zeros[..., None])
        errors = groups - levels * scales[..., None]
        sizes = errors.abs()
        total = sizes.sum(-1)
        best, least = scales.where(total < least, best), total.minimum(least)
        # The norm's proximal step sets the large errors aside, and least squares fits the scale to the rest.
        forgiven = (sizes - sizes.pow(NORM - 1) / (PENALTY * PENALTY_GROWTH**step)).relu_().copysign_(errors)
        fitted = (((groups - forgiven) * levels).sum(-1) / levels.square().sum(-1)).to(scale_dtype).float()
        scales = fitted.where(fitted.isfinite() & (fitted != 0), scales)
    return Grid(best, zeros)
