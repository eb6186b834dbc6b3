"""Pruning, as the trainer sees it."""

from collections import Counter
from typing import Any

import torch
from accelerate.utils import send_to_device

from ...configuration.pruning import WeightPruningConfig
from ...configuration.pruning_plan import PATTERN_LOCK
from ...notices import say_once
from ..ranks import whole
from ..technique import Export, Technique, TrainingRun
from .cutting import cut
from .pruner import Pruner


class Pruning(Technique):
    name = "pruning"

    def __init__(self, config: Any) -> None:
        if not isinstance(config, WeightPruningConfig):
            raise TypeError(f"pruning_config must be a WeightPruningConfig of optimum-inc, not {type(config)}.")
        self.config = config

    def prepare(self, model: Any, run: TrainingRun) -> None:
        if hasattr(model, "peft_config"):
            raise ValueError("A model with adapters saves only those, and its zeros would be lost: merge them first.")
        self.pruners = [Pruner(plan, model, run) for plan in self.config.plans()]
        uses = Counter(layer.name for pruner in self.pruners for layer in pruner.layers)
        if shared := [name for name, count in uses.items() if count > 1]:
            raise ValueError(f"{shared[0]} is in two entries of pruning_configs: part them with op_names.")
        self.sample = send_to_device(next(run.batches()), "cpu")

    def begin(self, step: int, total_steps: int) -> None:
        for pruner in self.pruners:
            if not pruner.is_done() and pruner.plan.end > total_steps:
                raise ValueError(
                    f"end_step={pruner.plan.end} is after the last of {total_steps} training steps, so "
                    f"target_sparsity={pruner.plan.target} would not be reached: lower it, or train for longer."
                )
        self.after_update(step)

    def before_update(self, step: int, learning_rate: float) -> None:
        for pruner in self.pruners:
            pruner.before_update(step)

    def after_update(self, step: int) -> None:
        for pruner in self.pruners:
            pruner.after_update(step)

    def is_settled(self) -> bool:
        return all(pruner.is_done() for pruner in self.pruners)

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = {f"{i}/{key}": value for i, each in enumerate(self.pruners) for key, value in each.state_dict().items()}
        return state | {"plans": self._fingerprint()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if not torch.equal(state["plans"], self._fingerprint()):
            raise ValueError("The checkpoint was saved with another pruning_config: resume with the same one.")
        for index, pruner in enumerate(self.pruners):
            prefix = f"{index}/"
            pruner.load_state_dict({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})

    def export(self, export: Export) -> None:
        if not self.is_settled():
            say_once("Training stopped before the end_step of pruning, so the model is short of its target_sparsity.")
        self.sparsity = percent_of_zeros(export.model)
        structured = [each for each in self.pruners if each.plan.pattern.can_be_cut]
        if names := {layer.name for pruner in structured for layer in pruner.layers}:
            cut(export, names, self.sample)

    def facts(self) -> dict[str, Any]:
        first = vars(self.config.weight_compression) | self.config.pruning_configs[0]
        pattern = None if first["pruning_type"] == PATTERN_LOCK else first["pattern"]
        return {"approach": first["pruning_type"], "pattern": pattern, "sparsity": self.sparsity}

    def _fingerprint(self) -> torch.Tensor:
        return torch.tensor(list(repr([pruner.plan for pruner in self.pruners]).encode()), dtype=torch.uint8)


def percent_of_zeros(model: Any) -> float:
    """Over all weights of two and four dimensions, embeddings included."""
    zeros = total = 0
    for name, weight in model.named_parameters():
        if name.rpartition(".")[2] == "weight" and weight.dim() in (2, 4):
            zeros, total = zeros + int(whole(weight).eq(0).sum()), total + weight.numel()
    return 100 * zeros / max(total, 1)
