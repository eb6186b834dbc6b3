"""One plan at work: its scores, its masks and its place in the schedule."""

from typing import Any

import torch

from ...configuration.pruning_plan import PATTERN_LOCK, SPARSE_GPT, PruningPlan
from ...nn.bundles import Layer
from ..ranks import from_first_rank_, placed_like, whole
from ..technique import TrainingRun
from .calibration import Calibration
from .criteria import CRITERIA
from .groups import PruningGroup
from .ranking import check_target, choose, lowest
from .selection import find_groups

# Progressive pruning takes the weights of the next units away in so many parts, the smallest first.
STAGES = 4


class Pruner:
    def __init__(self, plan: PruningPlan, model: Any, run: TrainingRun) -> None:
        self.plan, self.criterion = plan, CRITERIA.get(plan.criterion)
        self.groups = find_groups(model, plan)
        self.layers = [layer for group in self.groups for layer in group.layers]
        self.calibration = Calibration(model, run, plan, self.groups) if plan.criterion == SPARSE_GPT else None
        self.scores: dict[str, torch.Tensor] = {}  # By group.
        self.chosen = {group.name: torch.zeros(group.shape, dtype=torch.bool) for group in self.groups}
        self.masks: dict[str, torch.Tensor] = {}  # By layer, like its matrix. True where a weight is held at zero.
        self.placed: dict[str, list[Any]] = {}  # The same for its weight and bias, on their devices or sharded.
        self.chosen_for, self.stage = -1, STAGES  # A step of the schedule, and how much of its choice is masked.
        if plan.keeps_zeros:
            self.masks = {layer.name: _weights(layer) == 0 for layer in self.layers}
        if plan.criterion == PATTERN_LOCK:
            self.chosen, self.chosen_for = {}, plan.end
            if not run.is_resumed and not any(mask.any() for mask in self.masks.values()):
                raise ValueError("pattern_lock keeps the zeros of a pruned model, and the chosen layers have none.")
        else:
            check_target(self.groups, plan)
        frozen = [layer.name for layer in self.layers if not layer.module.weight.requires_grad]
        if frozen and (plan.lasso or (self.criterion and self.criterion.uses_gradients)):
            raise ValueError(
                f"{frozen[0]} is frozen, so it has no gradients for {'group lasso' if plan.lasso else plan.criterion}: "
                "exclude it, or use pruning_type='magnitude' or 'sparse_gpt'."
            )

    def is_done(self) -> bool:
        return self.chosen_for == self.plan.end and self.stage == STAGES

    def before_update(self, step: int) -> None:
        if self.is_done():
            return
        criterion = self.criterion
        if criterion and criterion.uses_gradients and (criterion.memory or self._due(step) > self.chosen_for):
            for group in self.groups:
                values = [criterion.of_weight(_weights(layer), _gradients(layer)) for layer in group.layers]
                scores = criterion.of_unit(group.reduce(values, self.plan.reduction))
                if not scores.sum().isfinite():  # Mixed precision overflows now and then, and skips the update.
                    continue
                earlier = self.scores.get(group.name) if criterion.memory else None
                self.scores[group.name] = scores if earlier is None else scores.add_(earlier, alpha=criterion.memory)
        for group in self.groups if self.plan.lasso else ():
            _add_lasso(group, self.plan.lasso)

    def after_update(self, step: int) -> None:
        self._hold_zeros()  # Adam moves them, and what follows must not see that.
        lacks_gradients = self.criterion and self.criterion.uses_gradients and len(self.scores) < len(self.groups)
        if (due := self._due(step)) > self.chosen_for and not lacks_gradients:
            self._mask(STAGES)
            self._choose(self.plan.sparsity_at(due))
            self.chosen_for, self.stage = due, 0
        if self.stage < STAGES:
            last = self.plan.last_pruning(self.chosen_for - 1)
            self._mask(STAGES if step >= self.chosen_for else STAGES * (step - last) // (self.chosen_for - last))
        if self.is_done():
            self.scores, self.chosen = {}, {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        parts = {"scores": self.scores, "chosen": self.chosen, "masks": self.masks}
        state = {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
        return state | {"progress": torch.tensor([self.chosen_for, self.stage])}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        def part(prefix: str) -> dict[str, torch.Tensor]:
            return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}

        self.scores = {name: tensor.to(self.layers[0].module.weight.device) for name, tensor in part("scores/").items()}
        self.chosen, self.masks, self.placed = part("chosen/"), part("masks/"), {}
        self.chosen_for, self.stage = state["progress"].tolist()

    def _due(self, step: int) -> int:
        """The step of the schedule whose units should be chosen by now. Progressive pruning looks one ahead."""
        last = self.plan.last_pruning(step)
        return min(last + self.plan.frequency, self.plan.end) if self.plan.is_progressive and last >= 0 else last

    def _choose(self, sparsity: float) -> None:
        if not sparsity:
            return
        if self.calibration:
            scores = self.calibration.scores()
        elif self.criterion and not self.criterion.uses_gradients:
            of_weight, reduction = self.criterion.of_weight, self.plan.reduction
            scores = [g.reduce([of_weight(_weights(layer)) for layer in g.layers], reduction) for g in self.groups]
        else:
            scores = [self.scores[group.name] for group in self.groups]
        for index, group in enumerate(self.groups):
            gone = self.chosen[group.name].to(scores[index].device)
            if self.plan.keeps_zeros:
                gone = gone | (group.reduce([_weights(layer).abs() for layer in group.layers], "max") == 0)
            scores[index] = scores[index].masked_fill(gone, -torch.inf)
        chosen = choose(self.groups, scores, self.plan, sparsity)
        if self.calibration:
            chosen = self.calibration.prune(chosen, [each == -torch.inf for each in scores])
        for group, units in zip(self.groups, chosen, strict=True):
            self.chosen[group.name] = from_first_rank_(units.contiguous().byte()).bool()

    def _mask(self, stage: int) -> None:
        if stage <= self.stage:
            return
        for group in self.groups:
            for layer, mask in zip(group.layers, group.expand(self.chosen[group.name]), strict=True):
                weights = _weights(layer)
                mask = mask.to(weights.device)
                held = self.masks.get(layer.name, torch.zeros_like(mask)).to(weights.device)
                if stage < STAGES:
                    waiting = mask & ~held
                    count = int(waiting.sum()) * (stage - self.stage) // (STAGES - self.stage)
                    mask = lowest(weights.abs().masked_fill_(~waiting, torch.inf), count)
                self.masks[layer.name] = held | mask
        self.stage, self.placed = stage, {}
        self._hold_zeros()

    @torch.no_grad()
    def _hold_zeros(self) -> None:
        for layer in self.layers:
            if (mask := self.masks.get(layer.name)) is None:
                continue
            # A pruned output loses its bias too, so that it can be cut out.
            has_bias = layer.module.bias is not None and self.plan.pattern.inputs is None
            parameters = [layer.module.weight, layer.module.bias][: 1 + has_bias]
            if layer.name not in self.placed:
                masks = (layer.like_weight(mask).contiguous(), mask.all(1))
                self.placed[layer.name] = list(map(placed_like, masks, parameters))
            for parameter, placed in zip(parameters, self.placed[layer.name], strict=True):
                parameter.masked_fill_(placed, 0)


def _weights(layer: Layer) -> torch.Tensor:
    return layer.matrix(whole(layer.module.weight)).float()


def _gradients(layer: Layer) -> torch.Tensor:
    gradient = layer.module.weight.grad
    return torch.zeros_like(_weights(layer)) if gradient is None else layer.matrix(whole(gradient)).float()


def _add_lasso(group: PruningGroup, strength: float) -> None:
    """The gradient of `strength` times the sum of the units' norms. As a loss, it could not reach sharded weights."""
    weights = [_weights(layer) for layer in group.layers]
    norms = group.reduce([each.square() for each in weights], "sum").sqrt_().clamp_(min=1e-12)
    for layer, each, norm in zip(group.layers, weights, group.expand(norms), strict=True):
        if (gradient := layer.module.weight.grad) is not None:
            pull = layer.like_weight(each / norm).to(gradient.dtype).contiguous()
            gradient.add_(placed_like(pull, gradient), alpha=strength)
