"""Speed and agreement, each as cells of a table by model."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from benchmarks.rounds import best_seconds, seconds_of
from benchmarks.tasks.kinds import Batch, Kind

FLOAT = "float32"
TIMED_BATCHES = 3

Cells = dict[str, dict[str, str]]


@torch.inference_mode()
def speed(kind: Kind, models: dict[str, Any], batches: list[Batch], rounds: int) -> Cells:
    """The mean over the first batches of each one's best round."""
    best = [
        best_seconds({name: partial(seconds_of, kind.timed, model, batch) for name, model in models.items()}, rounds)
        for batch in batches[:TIMED_BATCHES]
    ]
    seconds = {name: sum(batch[name] for batch in best) / len(best) for name in models}
    return {
        name: {"A batch, ms": f"{value * 1000:,.1f}", "Against float32": f"{seconds[FLOAT] / value:.2f} x"}
        for name, value in seconds.items()
    }


@torch.inference_mode()
def agreement(kind: Kind, models: dict[str, Any], batches: list[Batch]) -> Cells:
    expected = [kind.answer(models[FLOAT], batch) for batch in batches]
    cells = {}
    for name in models.keys() - {FLOAT}:
        values = defaultdict(list)
        for batch, answer in zip(batches, expected, strict=True):
            for measure, value in kind.compare(models[name], batch, answer).items():
                values[measure].append(value)
        texts = [_summary(measure, torch.cat(parts)) for measure, parts in values.items()]
        cells[name] = {"Agreement with float32": "; ".join(texts)}
    return cells


def _summary(measure: str, values: torch.Tensor) -> str:
    if values.dtype == torch.bool:
        return f"{measure} {values.float().mean():.1%} of {len(values):,}"
    return f"{measure} {values.mean():.4f} over {len(values):,}"
