"""What a unit is worth. Those with the lowest scores are pruned."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Criterion:
    of_weight: Callable[..., torch.Tensor]  # Given the weights, and their gradients if it uses them.
    of_unit: Callable[[torch.Tensor], torch.Tensor] = torch.abs  # Given the reduction of that over a unit.
    memory: float = 0.0  # How much of the earlier steps' score remains.
    uses_gradients: bool = True


# The sum of weight times gradient is the gradient of a factor on the whole unit, which the last two rows rank by.
CRITERIA = {
    "magnitude": Criterion(torch.abs, uses_gradients=False),
    "gradient": Criterion(lambda weight, gradient: gradient.abs()),
    "snip": Criterion(lambda weight, gradient: (weight * gradient).abs_()),
    "snip_momentum": Criterion(lambda weight, gradient: (weight * gradient).abs_(), memory=0.9),
    "block_mask": Criterion(torch.mul, memory=0.9),
    "retrain_free": Criterion(torch.mul, torch.square, memory=1.0),
}
