"""Logits processors and stopping criteria on NumPy's arrays. The common ones do far more work than they need."""

import functools
import sys
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from transformers import (
    EosTokenCriteria,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TopPLogitsWarper,
)

Processor = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Up to this many candidates, top-p sorts them alone rather than the whole vocabulary.
FEW_CANDIDATES = 1024


def quicker_criterion(criterion: Any) -> Callable[[np.ndarray, Any], list[bool]]:
    if type(criterion) is MaxLengthCriteria:
        return lambda text, _: [text.shape[1] >= criterion.max_length] * len(text)
    if type(criterion) is EosTokenCriteria:
        ends = set(criterion.eos_token_id.flatten().tolist())
        return lambda text, _: [token in ends for token in text[:, -1].tolist()]
    return lambda text, scores: (
        torch.as_tensor(criterion(torch.from_numpy(text), scores)).bool().expand(len(text)).tolist()
    )


def quicker_processor(processor: Any) -> Processor:
    """The same scores as `processor` gives."""
    kind = type(processor)
    if kind is MinNewTokensLengthLogitsProcessor:
        return _forbid(processor.eos_token_id, range(processor.prompt_length_to_skip + processor.min_new_tokens))
    if kind is MinLengthLogitsProcessor:
        return _forbid(processor.eos_token_id, range(processor.min_length))
    if kind is SuppressTokensLogitsProcessor:
        return _forbid(processor.suppress_tokens, range(sys.maxsize))
    if kind is SuppressTokensAtBeginLogitsProcessor:
        return _forbid(processor.begin_suppress_tokens, [processor.begin_index])
    if kind is TopPLogitsWarper and processor.filter_value == -torch.inf:
        processor = functools.partial(top_p, processor)
    return lambda text, scores: processor(torch.from_numpy(text), torch.from_numpy(scores)).float().numpy()


def _forbid(tokens: torch.Tensor, lengths: Container[int]) -> Processor:
    forbidden = tokens[tokens >= 0].long().numpy()

    def process(text: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if text.shape[1] in lengths:
            scores = scores.copy()
            scores[:, forbidden[forbidden < scores.shape[1]]] = -np.inf
        return scores

    return process


def top_p(processor: Any, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    candidates = int((scores != -torch.inf).sum(-1).max())
    if not 0 < candidates <= FEW_CANDIDATES:
        return processor(ids, scores)
    best, places = scores.topk(candidates)
    kept = processor(ids, best)
    lowest = kept.masked_fill(kept == -torch.inf, torch.inf).amin(-1, keepdim=True)
    if ((best == lowest) & (kept != best)).any():  # Which of two equals is kept depends on their places.
        return processor(ids, scores)
    return torch.full_like(scores, -torch.inf).scatter_(1, places, kept)
