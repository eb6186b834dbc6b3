"""Running calibration, while each group takes note of its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ...algorithms.observers import Histogram
from ...weight import Rounding
from ..model.targets import Target
from .input_group import InputGroup
from .padding import Padding


def observe(model: nn.Module, groups: list[InputGroup], run: Callable[[Any], Any]) -> list[InputGroup]:
    """Returns the groups, after joining those that are given the same tensor. Their targets must be observed."""
    for group in groups:
        if group.level == Rounding.STATIC and group.observer != "minmax":
            group.histogram = Histogram()

    def first(group: InputGroup, rows: torch.Tensor) -> None:
        group.observe(rows)
        if group.histogram and group.alphas == (None,):
            group.count(rows)

    groups = _Pass(groups, first).run(model, run)
    # A histogram of smoothed inputs needs the multipliers, which need all inputs.
    if smoothed := [group for group in groups if group.histogram and group.alphas != (None,) and group.is_reached]:
        _Pass(smoothed, InputGroup.count).run(model, run)
        if not any(group.histogram and group.histogram.reach for group in smoothed):
            raise ValueError("With smoothing, kl and percentile calibrate twice, but no layer ran the second time.")
    return groups


class _Pass:
    def __init__(self, groups: list[InputGroup], take: Callable[[InputGroup, torch.Tensor], None]) -> None:
        self.groups = {target: group for group in groups for target in group.targets}
        self.take, self.padding = take, Padding()
        self.last: tuple[InputGroup, torch.Tensor, float] | None = None

    def run(self, model: nn.Module, run: Callable[[Any], Any]) -> list[InputGroup]:
        observed = {matrix: target for target in self.groups if not target.stacked for matrix in target.observed}
        for matrix, target in observed.items():
            matrix.on_input = partial(self._on_input, target)
        try:
            with self.padding.following(model):
                run(model)
        finally:
            for matrix in observed:
                matrix.on_input = None
        return list(dict.fromkeys(self.groups.values()))

    def _on_input(self, target: Target, matrix: Any, x: torch.Tensor) -> None:
        group, total = self.groups[target], float(x.sum())
        if self.last and self.last[1] is x and self.last[2] == total:  # It may have been changed in place.
            leader = self.last[0]
            if not group.is_reached and group is not leader and _are_alike(group, leader):
                leader.targets.append(target)
                group = self.groups[target] = leader
            if group is leader:
                return
        self.last = group, x, total
        if len(rows := self.padding.real_rows(x)):
            self.take(group, rows.float().cpu())


def _are_alike(one: InputGroup, other: InputGroup) -> bool:
    plain = not any(target.is_embedding or target.window for target in (*one.targets, *other.targets))
    return plain and (one.settings, one.ladder) == (other.settings, other.ladder)
