"""Peak memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import torch

from ..kernels.devices import CPU

INTERVAL_SECONDS = 0.005


@contextmanager
def watch_memory(device: torch.device = CPU) -> Iterator[SimpleNamespace]:
    """Its `bytes` are how far resident memory, or that of torch's tensors on a GPU, rose. Time nothing meanwhile."""
    peak = SimpleNamespace(bytes=0)
    if device != CPU:
        (module := torch.get_device_module(device)).init()
        module.reset_peak_memory_stats(device)
        start = module.memory_allocated(device)
        yield peak
        peak.bytes = module.max_memory_allocated(device) - start
        return
    process, ended = psutil.Process(), threading.Event()

    def poll(start: int, is_last: bool = False) -> None:
        while not is_last:
            is_last = ended.wait(INTERVAL_SECONDS)
            peak.bytes = max(peak.bytes, process.memory_info().rss - start)

    (thread := threading.Thread(target=poll, args=[process.memory_info().rss], daemon=True)).start()
    try:
        yield peak
    finally:
        ended.set()
        thread.join()
