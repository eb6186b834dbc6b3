"""Times the engines in turn, so that a slow minute on the machine falls on all of them."""

import logging
import random
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from benchmarks.bandwidth import read_bandwidth
from benchmarks.results import Trial
from benchmarks.worker import Worker

logger = logging.getLogger(__name__)

Key = TypeVar("Key")


def make_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    """Random ids: a dense model's speed does not depend on the words, and no prefix can be reused."""
    generator = random.Random(0)
    return [generator.choices(range(vocabulary), k=length) for _ in range(count)]


def run_rounds(entrants: list[tuple[Worker, Trial]], prompts: list[list[int]], new_tokens: int) -> float:
    """Warm up on the first prompt and fill in the trials from the rest. Return the best memory bandwidth seen."""
    warm_up, *timed = prompts
    logger.info("Warming up")
    for worker, _ in entrants:
        worker.generate(warm_up, new_tokens)
    bandwidth = 0.0
    for number, prompt in enumerate(timed, start=1):
        logger.info("Round %d of %d", number, len(timed))
        bandwidth = max(bandwidth, read_bandwidth())
        time.sleep(0.3)  # Our own OpenMP threads spin for up to 200 ms after that.
        for worker, trial in entrants:
            timing = worker.generate(prompt, new_tokens)
            trial.prompt_rates.append(len(prompt) / timing.prompt_seconds)
            trial.decode_rates.append((new_tokens - 1) / timing.decode_seconds)  # The prompt gave the first.
    for worker, trial in entrants:
        trial.peak_bytes = worker.call("peak_bytes")
    return bandwidth


def best_seconds(turns: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, float]:
    """Each turn returns the seconds that it took. All take one in each round."""
    seconds = [{key: turn() for key, turn in turns.items()} for _ in range(rounds)]
    return {key: min(one_round[key] for one_round in seconds) for key in turns}


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
