"""The error of an engine: KL(float32 ‖ engine) of the next-token distributions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from transformers import AutoTokenizer

WINDOWS = 8
WINDOW_TOKENS = 512
SCORED = slice(256, 511)  # Positions with a long context and a next token, as llama.cpp's perplexity tool takes.

Key = TypeVar("Key")
Logits = Callable[[list[int]], np.ndarray]


def read_windows(source: Path | str, text: Path) -> list[list[int]]:
    tokens = AutoTokenizer.from_pretrained(source).encode(
        text.read_text("utf-8"), add_special_tokens=False, verbose=False
    )
    needed = WINDOWS * WINDOW_TOKENS
    if len(tokens) < needed:
        raise ValueError(f"The text has {len(tokens)} tokens, too few to score: give one of at least {needed}.")
    return [tokens[start : start + WINDOW_TOKENS] for start in range(0, needed, WINDOW_TOKENS)]


def mean_divergences(reference: Logits, engines: Mapping[Key, Logits], windows: list[list[int]]) -> dict[Key, float]:
    means = dict.fromkeys(engines, 0.0)
    for window in windows:
        expected = _log_probabilities(reference(window))
        for name, logits in engines.items():
            actual = _log_probabilities(logits(window))
            means[name] += (expected.exp() * (expected - actual)).sum(dim=-1).mean().item() / len(windows)
    return means


def _log_probabilities(logits: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(logits[SCORED]).double().log_softmax(dim=-1)
