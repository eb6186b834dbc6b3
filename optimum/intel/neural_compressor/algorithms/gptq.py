"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022).

Inputs are rounded one at a time, and the weights of those still to come move to cancel the error.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch

from ..weight import QuantizedWeight, Scheme
from .grid import Grid, find_grid
from .refine import refine
from .sweep import round_in_turn

DAMPING_TRIES = 8


@dataclass(frozen=True)
class GptqOptions:
    damping: float = 0.01
    block_size: int = 32
    act_order: bool = True  # The most active inputs go first.
    static_groups: bool = True  # Grids are fixed beforehand, so act-order leaves no trace in the file or the kernel.
    search: bool = True  # For the best grids beforehand, and for better scales and codes afterwards.
    sequential: bool = False  # For the caller: each layer of a block sees the earlier ones already quantized.


def gptq(
    weight: torch.Tensor, hessian: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype, options: GptqOptions
) -> QuantizedWeight:
    """`weight` is [outputs, inputs] and `hessian` [inputs, inputs]."""
    if not hessian.isfinite().all():
        raise ValueError("its calibration inputs hold NaN or infinity")
    weight = weight.float()
    inputs = weight.shape[1]
    size = inputs // scheme.groups(inputs)
    activity = hessian.diagonal()
    importance = (activity + options.damping * activity.mean()).view(-1, size)
    order = activity.argsort(descending=True, stable=True) if options.act_order else torch.arange(inputs)
    hessian = hessian / activity.mean().clamp(min=torch.finfo(torch.float32).tiny)
    spread, damping = _error_spread(hessian[order][:, order], options.damping)

    def grid_of(values: torch.Tensor, groups: slice) -> Grid:
        weighting = importance[groups] if options.search else None
        return find_grid(values.unflatten(1, (-1, size)), scheme, scale_dtype, weighting)

    scales, zeros = (part.T.contiguous() for part in grid_of(weight, slice(None)))  # [groups, outputs]
    columns = weight.T[order].contiguous()  # [inputs, outputs]; each turns into its codes less their zero points
    group_of = order // size
    # Where a group's grid waits for the earlier errors, they must all have arrived when it starts.
    starts = {*range(0, inputs, options.block_size), *(() if options.static_groups else range(0, inputs, size))}
    bounds = [*sorted(starts), inputs]
    for first, last in pairwise(bounds):
        if not options.static_groups and first % size == 0:
            group = first // size
            grid = grid_of(columns[first : first + size].T, slice(group, group + 1))
            scales[group], zeros[group] = grid.scales[:, 0], grid.zeros[:, 0]
        groups = group_of[first:last]
        coupling = spread[first:last, first:last].T
        columns[first:last], errors = round_in_turn(
            columns[first:last], None, coupling, scales[groups], zeros[groups], scheme.max_code
        )
        columns[last:].addmm_(spread[first:last, last:].T, errors)

    codes = columns[order.argsort()].view(-1, size, len(weight)).add_(zeros[:, None]).flatten(0, 1).T
    quantized = QuantizedWeight.from_codes(scheme, codes, scales.T.to(scale_dtype).contiguous(), zeros.T.contiguous())
    return refine(quantized, weight, hessian + damping * torch.eye(inputs)) if options.search else quantized


def _error_spread(hessian: torch.Tensor, damping: float) -> tuple[torch.Tensor, float]:
    """Upper triangular: row i says how much of input i's error each later input takes up. Also the damping used.

    This is the Cholesky factor of the inverse Hessian, with ones on its diagonal. Factoring the Hessian back to front
    and inverting that triangle gives it in half the work of the usual three steps.
    """
    identity = torch.eye(len(hessian))
    hessian = hessian.flip(0, 1)
    for _ in range(DAMPING_TRIES):
        factor, failed = torch.linalg.cholesky_ex(hessian + damping * identity)
        if not failed:
            spread = torch.linalg.solve_triangular(factor, identity, upper=False).flip(0, 1)
            return spread / spread.diagonal()[:, None], damping
        damping = max(10 * damping, 1e-4)  # Few or repeated tokens leave it singular.
    raise ValueError("its calibration statistics can't be factored")
