"""Weeds out an engine's hopeless settings: PyTorch's int4 op can be thirty times slower with the wrong type."""

from collections.abc import Mapping

from benchmarks.worker import Worker

MARGIN = 4  # Well beyond the noise of so short a run. Closer settings all go to the rounds.


def probe(worker: Worker) -> float:
    """Return the seconds for a short prompt and two new tokens, at their best of two."""
    timings = [worker.generate(list(range(first, first + 16)), new_tokens=2) for first in range(2)]
    return min(timing.prompt_seconds + timing.decode_seconds for timing in timings)


def hopeless(seconds: Mapping[str, float]) -> list[str]:
    return [setting for setting in seconds if seconds[setting] > MARGIN * min(seconds.values())]
