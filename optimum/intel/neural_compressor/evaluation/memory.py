"""Peak memory."""

import threading
from types import TracebackType

import psutil

INTERVAL_SECONDS = 0.005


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
