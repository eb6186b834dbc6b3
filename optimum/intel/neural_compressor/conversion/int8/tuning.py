"""Accuracy-aware tuning: the fastest model that scores well enough.

The steps that raise a group's precision are put in one order, the most useful first. A trial takes the first so many.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ...configuration.int8_spec import Int8Spec
from ...runtime.attach import attached
from ...tables import format_table
from ...weight import Rounding
from .input_group import InputGroup, Level
from .sensitivity import ModelCall, order_of_raising, recording, sensitivities

TITLES = ("Trial", "Static", "Dynamic", "In blocks", "Float", "Score", "Seconds", "")
COLUMNS = (Rounding.STATIC, Rounding.TOKEN, Rounding.ONCE, None)


@dataclass
class Tuner:
    model: nn.Module
    groups: list[InputGroup]
    spec: Int8Spec
    evaluate: Callable[[Any], Any]
    calibrate: Callable[[Any], Any] | None
    dtype: torch.dtype | None
    rows: list[list[Any]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)

    def tune(self) -> str:
        """Raises the groups' levels, and returns the table of trials. Raises ValueError if no trial passes."""
        self.start = time.monotonic()
        with recording(self.model, self.calls):
            self.baseline, seconds = self._score(dict.fromkeys(self.groups))
        if not math.isfinite(self.baseline):
            raise ValueError(f"eval_fn gave {self.baseline} for the float model, so nothing can be held against it.")
        bound = self.spec.accuracy.bound(self.baseline)
        goal = f"{'at least' if self.spec.accuracy.higher_is_better else 'at most'} {bound:.6g} passes"
        self._row("float", dict.fromkeys(self.groups), self.baseline, seconds, goal)

        if (steps := self._search()) is None:
            best = (max if self.spec.accuracy.higher_is_better else min)(self.scores)
            raise ValueError(
                f"None of {len(self.scores)} trials is accurate enough, so nothing is saved: the best scored "
                f"{best:.6g}, and {goal}. Raise tolerable_loss"
                + (", max_trials or timeout." if self._is_spent() else ".")
            )
        for group in steps:
            group.raise_level("tuning raised its precision")
        print(outcome := f"Trial {self.kept} is kept.", flush=True)
        return f"{format_table(TITLES, self.rows)}\n{outcome}"

    def _search(self) -> list[InputGroup] | None:
        failed = -1  # The most steps that are known to fall short.
        if not self.spec.conservative:
            if self._passes([]):
                return []
            failed = 0
            dynamic = [group for group in self.groups if group.level == Rounding.STATIC]
            if self.spec.static is None and dynamic and not self._is_spent() and self._passes(dynamic):
                return dynamic
        if self._is_spent():
            return None
        # Its last step would give the float model.
        order = order_of_raising(self.groups, self._sensitivities())[:-1]
        in_int8 = sum(len(group.ladder) - 2 for group in self.groups)
        passed = None
        while passed is None:
            if failed == len(order) or (self._is_spent() and len(self.scores) > 0):
                return None
            left = self.spec.tuning.max_trials - len(self.scores)
            count = in_int8 + 2 * (failed - in_int8) + 1 if failed >= in_int8 else min(2 * failed + 1, in_int8)
            if failed < in_int8 and (self.spec.conservative or left <= 2):
                count = in_int8
            count = min(count, len(order))
            passed, failed = (count, failed) if self._passes(order[:count]) else (None, count)
        while passed - failed > 1 and not self._is_spent():
            count = (passed + failed) // 2
            passed, failed = (count, failed) if self._passes(order[:count]) else (passed, count)
        return order[:passed]

    def _sensitivities(self) -> dict[InputGroup, float]:
        """Empty where each group's own error has to do: the model was only ever called in parts, or with a cache."""
        if self.spec.tuning.strategy == "mse":
            return {}
        calls: list[ModelCall] = []
        if self.calibrate:
            with recording(self.model, calls, stop=True):
                self.calibrate(self.model)
        calls = calls or self.calls
        return sensitivities(self.model, self.groups, calls, self.dtype) if calls else {}

    def _is_spent(self) -> bool:
        tuning = self.spec.tuning
        is_late = 0 < tuning.timeout < time.monotonic() - self.start
        return len(self.scores) >= tuning.max_trials or (is_late and len(self.scores) > 0)

    def _passes(self, steps: list[InputGroup]) -> bool:
        taken = Counter(steps)
        levels = {group: group.ladder[taken[group]] for group in self.groups}
        score, seconds = self._score(levels)
        self.scores.append(score)
        if passes := self.spec.accuracy.passes(score, self.baseline):
            self.kept = len(self.scores)
        self._row(str(len(self.scores)), levels, score, seconds, "passes" if passes else "fails")
        return passes

    def _score(self, levels: dict[InputGroup, Level]) -> tuple[float, float]:
        for group, level in levels.items():
            group.install(level, self.dtype)
        start = time.monotonic()
        is_float = all(level is None for level in levels.values())
        # A trial runs as the finished model will, so that its score and time are that model's.
        with attached(self.model) if isinstance(self.model, PreTrainedModel) and not is_float else nullcontext():
            score = self.evaluate(self.model)
        self.model.eval()
        try:
            return float(score), time.monotonic() - start
        except (TypeError, ValueError) as error:
            raise TypeError(f"eval_fn must return one number, not {score!r:.80}.") from error

    def _row(self, trial: str, levels: dict[InputGroup, Level], score: float, seconds: float, result: str) -> None:
        layers = Counter(level for group, level in levels.items() for _ in group.targets)
        layers[Rounding.ONCE] += layers[Rounding.NONE]
        self.rows.append([trial, *(layers[level] for level in COLUMNS), f"{score:11.6g}", f"{seconds:.1f}", result])
        lines = format_table(TITLES, self.rows).splitlines()
        print(*lines[-1:] if len(self.rows) > 1 else lines, sep="\n", flush=True)  # Each as soon as it is known.
