"""What the table asks of a quantizer, and what it remembers of a run."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.cache import digest
from benchmarks.harness.divergence import WINDOW_TOKENS
from optimum.intel.neural_compressor.data.windows import token_windows

RECORD_NAME = "record.json"


@dataclass(frozen=True)
class Job:
    source: Path  # the float checkpoint
    cache: Path  # holds all that is made from this checkpoint
    work_dir: Path
    calibration: Path
    windows: int
    llama_quantize: str

    @property
    def calibration_key(self) -> str:
        return f"{digest(self.calibration.read_bytes())}x{self.windows}"

    @property
    def entries(self) -> Path:
        return self.cache / f"entries-{self.calibration_key}"

    def calibration_windows(self) -> torch.Tensor:
        """[windows, tokens]: those that `optimum-cli inc quantize` takes from the same text."""
        tokenizer = AutoTokenizer.from_pretrained(self.source)
        windows = token_windows(str(self.calibration), tokenizer, self.windows, WINDOW_TOKENS)
        if sum(map(len, windows)) < self.windows * WINDOW_TOKENS:
            raise ValueError(f"{self.calibration} holds fewer than {self.windows} windows of {WINDOW_TOKENS} tokens.")
        return torch.stack(windows)


@dataclass(frozen=True)
class Duration:
    """On a busy machine only the CPU's seconds can be compared."""

    seconds: float
    cpu_seconds: float

    @classmethod
    def now(cls) -> "Duration":
        """Counts the children that have ended."""
        return cls(time.monotonic(), sum(os.times()[:4]))

    def __add__(self, other: "Duration") -> "Duration":
        return Duration(self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds)

    def __sub__(self, other: "Duration") -> "Duration":
        return Duration(self.seconds - other.seconds, self.cpu_seconds - other.cpu_seconds)


@dataclass(frozen=True)
class Record:
    entry: str  # as `--entries` takes it
    title: str
    tensor_bytes: int
    duration: Duration
    peak_bytes: int | None = None
    size_note: str | None = None  # if the size is not that of a file
    threads: int = field(default_factory=torch.get_num_threads)

    def save(self, folder: Path) -> None:
        (folder / RECORD_NAME).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        values = json.loads((folder / RECORD_NAME).read_text())
        return cls(**values | {"duration": Duration(**values["duration"])})


class Entry(Protocol):
    """Its `str` is its name in `--entries`."""

    def check(self, job: Job) -> None:
        """Raise now what would stop `quantize` later."""

    def quantize(self, job: Job, folder: Path) -> Record: ...

    def load(self, job: Job, folder: Path) -> Any:
        """The model to score."""


def load_float(source: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
