"""Round to nearest."""

import torch

from ..weight import QuantizedWeight, Scheme
from .grid import find_grid, row_slices


def round_to_nearest(
    weight: torch.Tensor,
    scheme: Scheme,
    scale_dtype: torch.dtype = torch.float16,
    search: bool = False,
    importance: torch.Tensor | None = None,
) -> QuantizedWeight:
    """`weight` is [outputs, inputs], of any float type.

    `search` clips groups where that lowers their squared error, weighted by `importance` [inputs] if given.
    """
    weighting = torch.ones(()) if importance is None else importance.view(scheme.groups(weight.shape[1]), -1)
    codes, scales, zeros = [], [], []
    for part in row_slices(weight):
        groups = part.float().unflatten(1, (scheme.groups(weight.shape[1]), -1))
        grid = find_grid(groups, scheme, scale_dtype, weighting if search else None)
        codes.append(grid.codes(groups, scheme).flatten(1).to(torch.uint8))
        scales.append(grid.scales.to(scale_dtype))
        zeros.append(grid.zeros)
    return QuantizedWeight.from_codes(scheme, torch.cat(codes), torch.cat(scales), torch.cat(zeros))
