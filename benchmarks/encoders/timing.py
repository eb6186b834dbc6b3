"""Gives each batch to every engine in turn."""

import logging
from dataclasses import dataclass, field
from functools import partial

from benchmarks.encoders.cases import Case
from benchmarks.rounds import best_seconds
from benchmarks.worker import Worker

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Entrant:
    """One engine with one of its settings."""

    engine: str
    setting: str
    worker: Worker
    static_shapes: bool
    seconds: dict[str, float] = field(default_factory=dict)  # by case
    labels: dict[tuple[str, int], list[int]] = field(default_factory=dict)  # by case and batch

    def turn(self, case: Case, index: int) -> float:
        reply = self.worker.call("classify", batch=case.batches[index], calls=case.calls)
        self.labels[case.title, index] = reply["labels"]
        return reply["seconds"]

    def predictions(self, case: Case) -> list[int]:
        return [label for index in range(len(case.batches)) for label in self.labels[case.title, index]]


def time_case(case: Case, entrants: list[Entrant]) -> None:
    """A case takes the sum of each batch's best turn."""
    logger.info("Timing %s", case.title)
    # Static shapes would hold a compiled model for every length of batch.
    entrants = [entrant for entrant in entrants if len(case.batches) == 1 or not entrant.static_shapes]
    for entrant in entrants:
        entrant.worker.call("classify", batch=case.batches[0], calls=1)
    best = [
        best_seconds({entrant: partial(entrant.turn, case, index) for entrant in entrants}, case.rounds)
        for index in range(len(case.batches))
    ]
    for entrant in entrants:
        entrant.seconds[case.title] = sum(batch[entrant] for batch in best)
