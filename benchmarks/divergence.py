"""The error of an engine: KL(float32 ‖ engine) of the next-token distributions."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

WINDOWS = 8
WINDOW_TOKENS = 512
SCORED = slice(256, 511)  # Positions with a long context and a next token, as llama.cpp's perplexity tool takes.

Logits = Callable[[list[int]], np.ndarray]


def split_windows(tokens: list[int]) -> list[list[int]]:
    needed = WINDOWS * WINDOW_TOKENS
    if len(tokens) < needed:
        raise ValueError(f"The text has {len(tokens)} tokens, too few to score: give one of at least {needed}.")
    return [tokens[start : start + WINDOW_TOKENS] for start in range(0, needed, WINDOW_TOKENS)]


def mean_divergences(reference: Logits, engines: Mapping[str, Logits], windows: list[list[int]]) -> dict[str, float]:
    means = dict.fromkeys(engines, 0.0)
    for window in windows:
        expected = _log_probabilities(reference(window))
        for name, logits in engines.items():
            actual = _log_probabilities(logits(window))
            means[name] += (expected.exp() * (expected - actual)).sum(dim=-1).mean().item() / len(windows)
    return means


def _log_probabilities(logits: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(logits[SCORED]).double().log_softmax(dim=-1)
