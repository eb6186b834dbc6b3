"""How fast this machine reads memory: the limit for decoding, which reads every weight once a token."""

import time

import torch

from optimum.intel.neural_compressor.kernels import library, memory

# Far more than any cache holds.
BYTES = 1 << 30


def read_bandwidth(rounds: int = 3) -> float:
    """Bytes a second at torch's thread count: the best of several ways to read, none of which does arithmetic."""
    data = memory.allocate(BYTES).fill_(1)
    threads = torch.get_num_threads()
    ways = [data.view(torch.float32).sum]
    ways += [lambda streams=streams: library.read_memory(data, streams, threads) for streams in (1, 2, 4, 8)]  # type: ignore[misc]
    best = float("inf")
    for _ in range(rounds):
        for read in ways:
            start = time.perf_counter()
            read()
            best = min(best, time.perf_counter() - start)
    return BYTES / best
