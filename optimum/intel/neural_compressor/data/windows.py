"""Packs a user's dataset into windows of tokens."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import torch

from .rows import pieces
from .sources import describe, read

# Cutting a text changes only the tokens next to the cut, so this many before it are not trusted.
_MARGIN = 256


def token_windows(
    dataset: Any, tokenizer: Any, count: int, length: int, *, column: str | None = None
) -> list[torch.Tensor]:
    """The first `count` windows of `length` tokens, or as many as there are; little more than that is read.

    Rows are joined in order, so there is no padding. The last window may be shorter, but holds two tokens or more.
    If the tokenizer starts a text with a BOS token, every window starts with one.
    """
    if count < 1 or length < 2:
        raise ValueError(f"Can't make {count} windows of {length} tokens: ask for 1 or more, of 2 tokens or more.")
    try:
        with closing(read(dataset, column)) as rows:
            tokens = _first_tokens(pieces(rows, tokenizer, column), tokenizer, count * length)
        windows = _cut(tokens, count, length, _opening_token(tokenizer))
        if not windows:
            raise ValueError("it holds no text, or a single token. Give it a few pages of text.")
    except (ValueError, OSError) as error:
        # The readers give the cause and the remedy; the name is added once, here.
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        kinds = (FileNotFoundError, IsADirectoryError, PermissionError, OSError, ValueError)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        raise kind(f"Can't read {describe(dataset)}: {cause}") from error
    return windows


def _first_tokens(stream: Iterable[Any], tokenizer: Any, wanted: int) -> list[int]:
    tokens: list[int] = []
    for is_text, run in groupby(stream, key=lambda piece: isinstance(piece, str)):
        for ids in [_tokenize_start(run, tokenizer, wanted - len(tokens))] if is_text else run:
            tokens += ids
            if len(tokens) >= wanted:
                return tokens
    return tokens


def _tokenize_start(parts: Iterator[str], tokenizer: Any, wanted: int) -> list[int]:
    """Tokenize ever longer beginnings of the text: parts tokenized one by one would differ at every seam."""
    size = 5 * (wanted + _MARGIN)  # characters
    held, held_size = [], 0
    while True:
        while held_size <= size and (part := next(parts, None)) is not None:
            held.append(part)
            held_size += len(part)
        ids = tokenizer("".join(held)[:size], add_special_tokens=False, verbose=False)["input_ids"]
        if held_size <= size or len(ids) >= wanted + _MARGIN:
            return ids[:wanted]
        size *= 2


def _opening_token(tokenizer: Any) -> int | None:
    """Found by trying, since many tokenizers name a BOS token that they never add."""
    if tokenizer is None:
        return None
    first = tokenizer("a")["input_ids"][:1]
    return first[0] if first and first != tokenizer("a", add_special_tokens=False)["input_ids"][:1] else None


def _cut(tokens: list[int], count: int, length: int, bos: int | None) -> list[torch.Tensor]:
    opening = [] if bos is None else [bos]
    step = length - len(opening)
    windows: list[torch.Tensor] = []
    start = 0
    while len(windows) < count:
        while start < len(tokens) and tokens[start] == bos:  # chats and tokenized rows bring their own
            start += 1
        window = opening + tokens[start : start + step]
        if len(window) < 2:
            break
        windows.append(torch.tensor(window, dtype=torch.int64))
        start += step
    return windows
