"""The inside of a worker process: holds one engine, and answers each line of JSON with another."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runners.base import Runner


def memory(field: str, process: int | str = "self") -> int:
    """Read `VmRSS` or its peak, `VmHWM`, in bytes. `getrusage` won't do: a child inherits its parent's peak."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def warm_page_cache(folder: Path) -> None:
    """Keep the disk, and which model was converted last, out of the load time."""
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


class Server:
    runner: Runner

    def __init__(self, runner_module: str) -> None:
        self.module = importlib.import_module(f"benchmarks.runners.{runner_module}")
        self.imports_bytes = memory("VmRSS")

    def load(self, folder: str, **options: Any) -> dict[str, Any]:
        warm_page_cache(Path(folder))
        start = time.perf_counter()
        self.runner = self.module.load(Path(folder), **options)
        seconds = time.perf_counter() - start
        return {"load_seconds": seconds, "tensor_bytes": self.runner.tensor_bytes(), "version": self.runner.version()}

    def generate(self, prompt: list[int], new_tokens: int) -> dict[str, Any]:
        return asdict(self.runner.generate(prompt, new_tokens))

    def peak_bytes(self) -> int:
        return memory("VmHWM") - self.imports_bytes

    def save_logits(self, tokens: list[int], path: str) -> None:
        np.save(path, self.runner.logits(tokens))


def serve(make_server: Callable[[str], object]) -> None:
    # In a group of its own, a paused worker is hung up by the kernel if the driver is killed.
    os.setpgrp()
    # Native libraries print too, so replies keep the pipe and all else goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = make_server(sys.argv[1])
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(Server)
