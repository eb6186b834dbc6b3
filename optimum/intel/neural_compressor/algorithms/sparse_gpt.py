"""SparseGPT (Frantar and Alistarh, 2023).

Inputs are pruned one at a time, and the weights of those still to come move to cancel the error.
"""

from collections.abc import Callable

import torch

from .gptq import factor

DAMPING = 0.01


def sparse_gpt(
    weight: torch.Tensor, hessian: torch.Tensor, choose: Callable[[torch.Tensor, slice], torch.Tensor], stretch: int
) -> torch.Tensor:
    """`weight` is float32 [outputs, inputs] and `hessian` [inputs, inputs]. Returns the pruned weight.

    For each `stretch` of inputs, `choose` gets what pruning each weight would cost by then, and says which go.
    """
    inputs = weight.shape[1]
    size = hessian.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    feedback, costs = factor(hessian / size, torch.arange(inputs), DAMPING)
    columns, errors = weight.T.clone(memory_format=torch.contiguous_format), weight.new_empty(weight.T.shape)
    for first in range(0, inputs, stretch):
        span = slice(first, min(first + stretch, inputs))
        targets = torch.addmm(columns[span], feedback[:first, span].T, errors[:first], alpha=-1)
        moved = columns[span] + torch.linalg.solve_triangular(
            feedback[span, span].T, targets - columns[span], upper=False
        )
        pruned = choose((moved.square() * costs[span, None]).T, span).T
        for row, column in enumerate(range(first, span.stop)):
            value = (targets[row] - feedback[first:column, column] @ errors[first:column]).masked_fill_(pruned[row], 0)
            errors[column], columns[column] = value - columns[column], value
    return columns.T
