"""Peak memory."""

import threading
from types import TracebackType

import psutil
import torch

from ..kernels.devices import CPU

INTERVAL_SECONDS = 0.005


def watch_memory(device: torch.device) -> "PeakMemory | PeakGpuMemory":
    return PeakMemory() if device == CPU else PeakGpuMemory(device)


class PeakGpuMemory:
    """How far the bytes of torch's tensors on a GPU rise inside a `with` block."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)

    def __enter__(self) -> "PeakGpuMemory":
        self._module.init()
        self._module.reset_peak_memory_stats(self._device)
        self._start, self.bytes = self._module.memory_allocated(self._device), 0
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.bytes = self._module.max_memory_allocated(self._device) - self._start


class PeakMemory:
    """Watches how far resident memory rises inside a `with` block. It takes a little time, so time nothing there."""

    def __enter__(self) -> "PeakMemory":
        self._process, self._done = psutil.Process(), threading.Event()
        self._start = self._process.memory_info().rss
        self.bytes = 0
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        done = False
        while not done:
            done = self._done.wait(INTERVAL_SECONDS)
            self.bytes = max(self.bytes, self._process.memory_info().rss - self._start)
