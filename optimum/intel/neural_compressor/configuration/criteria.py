"""`AccuracyCriterion` and `TuningCriterion`: how much accuracy tuning may lose, and how long it may search."""

import math
from dataclasses import dataclass
from typing import Any

from .names import checks_keywords
from .values import read_choice, read_count, read_flag

STRATEGIES = ("basic", "mse", "mse_v2")
# The fastest model that passes also has the fewest float layers, so these ask for the same.
OBJECTIVES = ("performance", "modelsize", "footprint")


@checks_keywords
@dataclass
class AccuracyCriterion:
    higher_is_better: bool = True
    criterion: str = "relative"
    tolerable_loss: float = 0.01

    def __post_init__(self) -> None:
        read_flag("higher_is_better", self.higher_is_better)
        read_choice("criterion", self.criterion, ("relative", "absolute"))
        if not isinstance(self.tolerable_loss, int | float) or not math.isfinite(self.tolerable_loss):
            raise ValueError(f"tolerable_loss={self.tolerable_loss!r} must be a number.")

    def bound(self, baseline: float) -> float:
        """The worst score that passes, if the float model scores `baseline`."""
        loss = self.tolerable_loss * (abs(baseline) if self.criterion == "relative" else 1)
        return baseline - loss if self.higher_is_better else baseline + loss

    def passes(self, score: float, baseline: float) -> bool:
        return score >= self.bound(baseline) if self.higher_is_better else score <= self.bound(baseline)


@checks_keywords
@dataclass
class TuningCriterion:
    strategy: str = "basic"
    strategy_kwargs: dict[str, Any] | None = None
    timeout: float = 0  # Seconds; 0 is no limit.
    max_trials: int = 100
    objective: str | list[str] = "performance"

    def __post_init__(self) -> None:
        read_choice("strategy", self.strategy, STRATEGIES)
        if self.strategy_kwargs:
            raise ValueError(f"strategy_kwargs={self.strategy_kwargs!r} is not supported: no strategy has options.")
        if type(self.timeout) not in (int, float) or not 0 <= self.timeout < math.inf:
            raise ValueError(f"timeout={self.timeout!r} must be a number of seconds, or 0 for no limit.")
        self.max_trials = read_count("max_trials", self.max_trials)
        for objective in self.objective if isinstance(self.objective, list) and self.objective else [self.objective]:
            read_choice("objective", objective, OBJECTIVES)
