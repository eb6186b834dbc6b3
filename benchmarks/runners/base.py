"""What a worker asks of an engine."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Timing:
    """One greedy generation."""

    prompt_seconds: float  # until the first new token is known
    decode_seconds: float  # from the first new token to the last
    new_tokens: int


class Runner(Protocol):
    """A loaded model, as returned by a module's `load(folder, threads, context, **options)`."""

    def generate(self, prompt: list[int], new_tokens: int) -> Timing:
        """Start from an empty cache, and go on through any end-of-text token."""

    def logits(self, tokens: list[int]) -> np.ndarray:
        """Return float32 `[tokens, vocabulary]`."""

    def tensor_bytes(self) -> int: ...

    def version(self) -> str: ...
