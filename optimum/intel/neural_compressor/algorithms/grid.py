"""Choosing the grid that each group is rounded to: its scale and zero point."""

from typing import NamedTuple

import torch

from ..weight import Scheme

# Work goes in slices of this many weights, which stay in the cache.
SLICE_VALUES = 1 << 18
GPU_SLICE_VALUES = 1 << 24  # Fewer would leave it waiting for Python.
# The search tries ranges down to this share of a group's full range.
SMALLEST_RANGE = 0.7
SEARCH_STEPS = 16


class Grid(NamedTuple):
    scales: torch.Tensor  # float32 [outputs, groups], already rounded to the type that stores them
    zeros: torch.Tensor  # float32 [outputs, groups]

    def codes(self, groups: torch.Tensor, scheme: Scheme) -> torch.Tensor:
        """The nearest codes of [outputs, groups, size], as floats."""
        return (groups / self.scales[..., None]).round_().add_(self.zeros[..., None]).clamp_(0, scheme.max_code)


def row_slices(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return weight.split(max(1, (SLICE_VALUES if weight.is_cpu else GPU_SLICE_VALUES) // weight[0].numel()))


def find_grid(groups: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype, importance: torch.Tensor | None) -> Grid:
    """For float32 [outputs, groups, size]. Zero is always on the grid.

    Without `importance`, a grid spans its group. With it ([groups, size]), a grid may clip its group, if that
    lowers the squared error weighted by it.
    """
    parts = [_find_grid(part, scheme, scale_dtype, importance) for part in row_slices(groups)]
    return Grid(*map(torch.cat, zip(*parts, strict=True)))


def _find_grid(groups: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype, importance: torch.Tensor | None) -> Grid:
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    best = _spanning(low, high, scheme, scale_dtype)
    if not best.scales.isfinite().all():
        raise ValueError(f"its values are too large for {scale_dtype} scales: pass scale_dtype='fp32'")
    if importance is None:
        return best

    def error_of(grid: Grid) -> torch.Tensor:
        rounded = grid.codes(groups, scheme).sub_(grid.zeros[..., None]).mul_(grid.scales[..., None])
        return rounded.sub_(groups).square_().mul_(importance).sum(-1)

    least = error_of(best)
    for share in torch.linspace(1, SMALLEST_RANGE, SEARCH_STEPS)[1:].tolist():
        grid = _spanning(low * share, high * share, scheme, scale_dtype)
        error = error_of(grid)
        better = error < least
        best = Grid(grid.scales.where(better, best.scales), grid.zeros.where(better, best.zeros))
        least = error.where(better, least)
    return best


def _spanning(low: torch.Tensor, high: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> Grid:
    if not scheme.symmetric:
        exact = (high - low) / scheme.max_code
    elif scheme.bits == 8:
        exact = torch.maximum(high, -low) / (scheme.middle_code - 1)
    else:
        # There is one more code below zero than above. The scale's sign gives it to the side with the largest value.
        exact = high.where(high > -low, low) / -scheme.middle_code
    scales = exact.to(scale_dtype)
    # A tiny scale loses most of its digits in 16 bits. Rounded down it would clip, and zero can't divide.
    too_small = (scales.float().abs() < 0.995 * exact.abs()) | (scales == 0)
    scales = (
        torch.nextafter(scales, torch.full_like(scales, torch.inf).copysign(scales)).where(too_small, scales).float()
    )
    if scheme.symmetric:
        return Grid(scales, torch.full_like(scales, scheme.middle_code))
    return Grid(scales, (-low / scales).round_().clamp_(0, scheme.max_code))
