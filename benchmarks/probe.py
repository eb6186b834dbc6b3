"""Weeds out an engine's hopeless settings: PyTorch's int4 op can be thirty times slower with the wrong type."""

from collections.abc import Mapping

from benchmarks.runners.base import Timing
from benchmarks.worker import Worker

MARGIN = 2  # Well beyond the noise of so short a run. Closer settings all go to the rounds.


def probe(worker: Worker) -> Timing:
    """Time a few tokens, at their best of three."""
    timings = [worker.generate(list(range(first, first + 4)), new_tokens=2) for first in range(3)]
    return Timing(min(each.prompt_seconds for each in timings), min(each.decode_seconds for each in timings), 2)


def hopeless(timings: Mapping[str, Timing]) -> list[str]:
    """Name the settings that another beats by the margin in both phases."""
    return [
        setting
        for setting, timing in timings.items()
        if any(
            timing.prompt_seconds > MARGIN * other.prompt_seconds
            and timing.decode_seconds > MARGIN * other.decode_seconds
            for other in timings.values()
        )
    ]
