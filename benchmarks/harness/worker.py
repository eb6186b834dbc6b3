"""A runner in a process of its own. Both ends are here, and need only the standard library."""

import importlib
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]  # From here any interpreter finds `benchmarks`.


class Worker:
    """Paused between calls, so that its thread pool can't spin while another engine is timed."""

    def __init__(self, python: Path, runner: str, environment: dict[str, str]) -> None:
        """`runner` names a module of `benchmarks.runners` and a class in it, as `llama.Llama` does."""
        self.runner = runner
        self.process = subprocess.Popen(
            [python, "-m", __name__, runner],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the `Server`, or else of its runner."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        try:
            pickle.dump((method, arguments, options), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (BrokenPipeError, EOFError):
            raise RuntimeError(f"{self.runner} ended with status {self.process.wait()} during `{method}`.") from None
        self.process.send_signal(signal.SIGSTOP)
        return reply

    def close(self) -> None:
        self.process.kill()
        with suppress(ValueError):  # It was closed before.
            self.process.communicate()


class Server:
    def __init__(self, runner: str) -> None:
        module, name = runner.split(".")
        self.runner_class = getattr(importlib.import_module(f"benchmarks.runners.{module}"), name)
        self.imports_bytes = memory("VmRSS")

    def load(self, folder: Path, **options: Any) -> None:
        # Keeps the disk, and which model was converted last, out of the load time.
        subprocess.run(["cat", *filter(Path.is_file, folder.iterdir())], stdout=subprocess.DEVNULL, check=True)
        start = time.perf_counter()
        self.runner = self.runner_class(folder, **options)
        self.seconds = time.perf_counter() - start

    def load_seconds(self) -> float:
        return self.seconds

    def peak_bytes(self) -> int:
        return memory("VmHWM") - self.imports_bytes


def memory(field: str, process: int | str = "self") -> int:
    """Reads `VmRSS` or its peak, `VmHWM`, in bytes. `getrusage` won't do: a child inherits its parent's peak."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def serve(runner: str) -> None:
    os.setpgrp()  # In a group of its own, a paused worker is hung up by the kernel if the driver is killed.
    # Native libraries print too, so replies keep the pipe and all else goes to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server(runner)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments, options = pickle.load(sys.stdin.buffer)
        pickle.dump(
            getattr(server if hasattr(server, method) else server.runner, method)(*arguments, **options), replies
        )
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
