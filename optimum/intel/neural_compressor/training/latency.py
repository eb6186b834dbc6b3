"""Timing a model on batches."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .technique import Inputs


@torch.no_grad()
def time_batches(run: Callable[..., Any], batches: Sequence[Inputs], threads: int) -> tuple[float, int]:
    """The seconds that all take after a warm-up, and how many examples they hold."""
    if not batches:
        raise ValueError("There is no batch to time: the dataset is empty.")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        run(**batches[0])
        start = time.perf_counter()
        for batch in batches:
            run(**batch)
        return time.perf_counter() - start, sum(len(next(iter(batch.values()))) for batch in batches)
    finally:
        torch.set_num_threads(before)
