"""The driver's handle on a process that holds one engine."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import ROOT
from benchmarks.runners.base import Timing


class Worker:
    """Paused between calls, so that its thread pool can't spin while another engine is timed."""

    def __init__(
        self, python: Path, runner: str, environment: dict[str, str], server: str = "benchmarks.server"
    ) -> None:
        self.runner = runner
        self.process = subprocess.Popen(
            [python, "-m", server, runner],
            cwd=ROOT,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of the server module's `Server`."""
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # The empty reply reports it.
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"The {self.runner} worker ended with status {self.process.wait()} during `{method}`.")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def generate(self, prompt: list[int], new_tokens: int) -> Timing:
        timing = Timing(**self.call("generate", prompt=prompt, new_tokens=new_tokens))
        if timing.new_tokens != new_tokens:
            raise RuntimeError(f"The {self.runner} worker made {timing.new_tokens} tokens instead of {new_tokens}.")
        return timing

    def logits(self, tokens: list[int]) -> np.ndarray:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self.call("save_logits", tokens=tokens, path=file.name)
            return np.load(file.name)

    def close(self) -> None:
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()
