"""The table that a recipe ends with."""

from dataclasses import dataclass
from typing import Any

import torch

from ...nn.layers import memory_footprint
from ...tables import format_table
from ..latency import time_batches
from .task import Task

TIMED_BATCHES, ROUNDS = 32, 3


@dataclass
class Comparison:
    """Each column has a value for each model."""

    models: list[str]
    scores: dict[str, float]
    columns: dict[str, list[str]]

    def __str__(self) -> str:
        return format_table(["", *self.columns], zip(self.models, *self.columns.values(), strict=True))


def compare(models: dict[str, Any], task: Task) -> Comparison:
    scores = {name: task.score(model) for name, model in models.items()} if task.validation else {}
    columns = {task.metric.capitalize(): [f"{score:.4f}" for score in scores.values()]} if scores else {}
    columns["Size, MB"] = [f"{memory_footprint(model) / 1e6:,.1f}" for model in models.values()]
    if not task.workflow.accuracy_only and (task.validation or task.train or task.test):
        columns["Latency, ms"] = [f"{1000 * each:,.2f}" for each in _seconds_an_example(models, task, 1)]
        if task.workflow.benchmark:
            seconds = _seconds_an_example(models, task, task.batch_size)
            columns["Examples a second"] = [f"{1 / each:,.1f}" for each in seconds]
    return Comparison(list(models), scores, columns)


def _seconds_an_example(models: dict[str, Any], task: Task, batch_size: int) -> list[float]:
    """The models take turns, so that a busy moment does not count against one of them."""
    batches = task.batches((task.validation or task.train or task.test)[: TIMED_BATCHES * batch_size], batch_size)
    threads = torch.get_num_threads()
    rounds = [[time_batches(model.eval(), batches, threads) for model in models.values()] for _ in range(ROUNDS)]
    return [min(seconds / examples for seconds, examples in timings) for timings in zip(*rounds, strict=True)]
