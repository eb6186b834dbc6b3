"""A checked request for pruning: its pattern, criterion and schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# The sparsity at progress t from 0 to 1, for the target s.
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "exp": lambda t, s: 1 - (1 - s) ** t,
    "linear": lambda t, s: s * t,
    "cube": lambda t, s: s * t**3,
    "cos": lambda t, s: s * (1 - math.cos(t * math.pi / 2)),
}
CRITERIA = ("magnitude", "gradient", "snip", "snip_momentum", "block_mask", "retrain_free")
PATTERN_LOCK, SPARSE_GPT = "pattern_lock", "sparse_gpt"


@dataclass(frozen=True)
class Pattern:
    """Blocks of `outputs` by `inputs`, where None is all of them. With `zeros`, only so many of a block are pruned."""

    name: str
    outputs: int | None = 1
    inputs: int | None = 1
    zeros: int | None = None

    @property
    def is_heads(self) -> bool:
        return self.name == "mha"

    @property
    def can_be_cut(self) -> bool:
        return self.outputs is None or self.inputs is None


@dataclass(frozen=True)
class PruningPlan:
    """One entry of `pruning_configs`, checked."""

    criterion: str  # One of CRITERIA, PATTERN_LOCK or SPARSE_GPT.
    is_progressive: bool
    reduction: str
    pattern: Pattern
    target: float
    least: float
    most: float
    is_global: bool
    start: int
    end: int
    frequency: int
    schedule: str
    names: tuple[str, ...]
    excluded_names: tuple[str, ...]
    types: tuple[str, ...]
    lasso: float
    keeps_zeros: bool
    samples: int

    def sparsity_at(self, step: int) -> float:
        if step >= self.end:
            return self.target
        return SCHEDULES[self.schedule]((step - self.start) / (self.end - self.start), self.target)

    def last_pruning(self, step: int) -> int:
        """The latest step of the schedule up to `step`, or -1."""
        if step >= self.end:
            return self.end
        return step - (step - self.start) % self.frequency if step >= self.start else -1
