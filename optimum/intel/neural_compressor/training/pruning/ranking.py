"""From scores to the units that go."""

import math
from collections.abc import Sequence

import torch

from ...configuration.pruning_plan import PruningPlan
from .groups import Blocks, PruningGroup

SLACK = 1e-6  # 0.3 of 10 units are 3, however the product rounds.


def lowest(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Exactly `count` are True. Of equal scores, the first go."""
    if count <= 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    flat = scores.flatten()
    threshold = flat.kthvalue(count).values
    chosen = flat < threshold
    chosen[(flat == threshold).nonzero()[: count - int(chosen.sum()), 0]] = True
    return chosen.view(scores.shape)


def choose(
    groups: Sequence[PruningGroup], scores: Sequence[torch.Tensor], plan: PruningPlan, sparsity: float
) -> list[torch.Tensor]:
    """Units that went before have the score -infinity, and always go."""
    scores = [group.protect(each) for group, each in zip(groups, scores, strict=True)]
    if plan.is_global:
        least = plan.least * sparsity / plan.target if plan.target else 0
        bounded = [
            each.masked_fill(~lowest(each, _most(group, plan)), torch.inf)
            .masked_fill_(lowest(each, _count(least, each.numel())), -torch.inf)
            .flatten()
            for group, each in zip(groups, scores, strict=True)
        ]
        parts = _lowest_weights(groups, torch.cat(bounded), sparsity).split([each.numel() for each in scores])
        chosen = [
            part.view(group.shape) | (each == -torch.inf).view(group.shape)
            for part, group, each in zip(parts, groups, bounded, strict=True)
        ]
    else:
        chosen = [lowest(each, _count(sparsity, each.numel())) for each in scores]
    return [units | (each == -torch.inf) for units, each in zip(chosen, scores, strict=True)]


def check_target(groups: Sequence[PruningGroup], plan: PruningPlan) -> None:
    """Units may be too coarse for the limit on each layer."""
    for ranked in [groups] if plan.is_global else [[group] for group in groups]:
        where = "the model" if plan.is_global else ranked[0].name
        total = sum(math.prod(group.shape) * group.unit_size for group in ranked)
        if (most := sum(_most(group, plan) * group.unit_size for group in ranked)) < _count(plan.target, total):
            raise ValueError(
                f"target_sparsity={plan.target} can't be reached in {where}: "
                f"whole units of {plan.pattern.name!r} give at most {most / total:.3f} "
                f"within max_sparsity_ratio_per_op={plan.most}."
            )


def _lowest_weights(groups: Sequence[PruningGroup], scores: torch.Tensor, sparsity: float) -> torch.Tensor:
    if len({group.unit_size for group in groups}) == 1:  # There may be many millions, and sorting is slow.
        return lowest(scores, _count(sparsity, len(scores)))
    sizes = torch.cat([scores.new_full((math.prod(g.shape),), g.unit_size, dtype=torch.long) for g in groups])
    totals = sizes[scores.argsort(stable=True)].cumsum(0)
    needed = _count(sparsity, int(totals[-1]))
    return lowest(scores, int((totals < needed).sum()) + (needed > 0))


def _count(share: float, total: int) -> int:
    return math.ceil(share * total - SLACK)


def _most(group: PruningGroup, plan: PruningPlan) -> int:
    zeros, inputs = (group.pattern.zeros, group.pattern.inputs) if isinstance(group, Blocks) else (None, None)
    return math.floor(min(plan.most, zeros / inputs if zeros and inputs else 1) * math.prod(group.shape) + SLACK)
