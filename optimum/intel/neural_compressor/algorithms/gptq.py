"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022).

Inputs are rounded one at a time, and the weights of those still to come move to cancel the error.
"""

from dataclasses import dataclass

import torch

from ..weight import QuantizedWeight, Scheme
from .grid import Grid, find_grid

DAMPING_TRIES = 8


@dataclass(frozen=True)
class GptqOptions:
    damping: float = 0.01
    block_size: int = 128
    act_order: bool = True  # The most active inputs go first.
    static_groups: bool = True  # Grids are fixed beforehand, so act-order leaves no trace in the file or the kernel.
    search: bool = True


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
    spread = _error_spread(hessian[order][:, order], options.damping)

    def grid_of(values: torch.Tensor, groups: slice) -> Grid:
        weighting = importance[groups] if options.search else None
        return find_grid(values.unflatten(1, (-1, size)), scheme, scale_dtype, weighting)

    scales, zeros = (part.T.contiguous() for part in grid_of(weight, slice(None)))  # [groups, outputs]
    lowest, highest = -zeros, scheme.max_code - zeros
    columns = weight.T[order].contiguous()  # [inputs, outputs]; each turns into its codes less their zero points
    group_of = (order // size).tolist()
    # Where a group's grid waits for the earlier errors, they must all have arrived when it starts.
    starts = {*range(0, inputs, options.block_size), *(() if options.static_groups else range(0, inputs, size))}
    bounds = [*sorted(starts), inputs]
    for first, last in zip(bounds, bounds[1:], strict=False):
        if not options.static_groups and first % size == 0:
            group = first // size
            grid = grid_of(columns[first : first + size].T, slice(group, group + 1))
            scales[group], zeros[group] = grid.scales[:, 0], grid.zeros[:, 0]
            lowest[group], highest[group] = -zeros[group], scheme.max_code - zeros[group]
        errors = columns.new_empty(last - first, len(weight))
        for done, index in enumerate(range(first, last)):
            group = group_of[index]
            column = torch.addmv(columns[index], errors[:done].T, spread[first:index, index], alpha=-1)
            steps = torch.clamp((column / scales[group]).round_(), lowest[group], highest[group], out=columns[index])
            torch.addcmul(column, steps, scales[group], value=-1, out=errors[done])
        columns[last:].addmm_(spread[first:last, last:].T, errors, alpha=-1)

    codes = columns[order.argsort()].view(-1, size, len(weight)).add_(zeros[:, None]).flatten(0, 1).T
    return QuantizedWeight.from_codes(scheme, codes, scales.T.to(scale_dtype).contiguous(), zeros.T.contiguous())


def _error_spread(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """Upper triangular: row i says how much of input i's error each later input takes up.

    This is the Cholesky factor of the inverse Hessian, with ones on its diagonal. Factoring the Hessian back to front
    and inverting that triangle gives it in half the work of the usual three steps.
    """
    identity = torch.eye(len(hessian))
    hessian = hessian.flip(0, 1) / hessian.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    for _ in range(DAMPING_TRIES):
        factor, failed = torch.linalg.cholesky_ex(hessian + damping * identity)
        if not failed:
            spread = torch.linalg.solve_triangular(factor, identity, upper=False).flip(0, 1)
            return spread / spread.diagonal()[:, None]
        damping = max(10 * damping, 1e-4)  # Few or repeated tokens leave it singular.
    raise ValueError("its calibration statistics can't be factored")
