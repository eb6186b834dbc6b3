"""Turns rows of any kind into pieces of text and lists of token ids."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch

from .columns import choose_column, words
from .tokenizer import well_formed

_SAMPLE_ROWS = 100
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Passage(str):
    """A stretch of one long text, which continues the stretch before it with nothing between them."""


def is_one_row(dataset: Any) -> bool:
    """Whether the items are single tokens or the turns of a chat, and not rows."""
    if isinstance(dataset, list) and dataset:
        return isinstance(dataset[0], int) or (isinstance(dataset[0], Mapping) and {"role", "content"} <= {*dataset[0]})
    return hasattr(dataset, "ndim") and hasattr(dataset, "tolist") and dataset.ndim <= 1


def pieces(rows: Iterator[Any], tokenizer: Any, column: str | None) -> Iterator[str | list[int]]:
    """Neighbouring strings are parts of one text, in which a blank line separates the rows."""
    separator = ""
    for value in _values(rows, column):
        for piece in _flatten(value, tokenizer):
            if tokenizer is None and isinstance(piece, str) and piece.strip():
                raise ValueError("it holds text, and there is no tokenizer. Pass `tokenizer`, or rows of token ids.")
            if isinstance(piece, list | Passage):
                yield piece
            elif piece.strip():
                yield separator + well_formed(piece)
                separator = "\n\n"


def _values(rows: Iterator[Any], column: str | None) -> Iterator[Any]:
    """The text cell of each dict row, and other rows as they are."""
    name = None
    for row in rows:
        if isinstance(row, Mapping) and row:
            sample = [row, *islice(rows, 0 if column is None and "input_ids" in row else _SAMPLE_ROWS)]
            name = choose_column([item for item in sample if isinstance(item, Mapping)], column)
            rows = chain(sample, rows)
            break
        yield row
    for row in rows:
        if not isinstance(row, Mapping):
            yield row
        elif name not in row:  # some writers leave out the key of a null, but other text must not vanish
            if any(words(cell) >= 3 for cell in row.values()):
                raise ValueError(f"a row has {list(row)} but no {name!r}. Give all rows the same text column.")
        elif name == "input_ids" and row.get("attention_mask") is not None:
            yield _Masked(row[name], row["attention_mask"])
        else:
            yield row[name]


class _Masked:
    """Rows of token ids, and the attention mask that tells their padding."""

    def __init__(self, ids: Any, mask: Any) -> None:
        self.ids, self.mask = _id_rows(ids), _id_rows(mask)
        if list(map(len, self.ids)) != list(map(len, self.mask)):
            raise ValueError("`input_ids` and `attention_mask` differ in shape. Pass them as the tokenizer made them.")


def _flatten(value: Any, tokenizer: Any) -> Iterator[str | list[int]]:
    if isinstance(value, list | tuple) and value and torch.is_tensor(value[0]):
        # A row or a batch of (inputs, labels) differs from a list of rows in its type or its depth.
        value = value[0] if isinstance(value, tuple) or value[0].ndim == 2 else [row.tolist() for row in value]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        yield value
    elif isinstance(value, _Masked):
        for ids, mask in zip(value.ids, value.mask, strict=True):
            yield _checked([token for token, kept in zip(ids, mask, strict=True) if kept])
    elif isinstance(value, list | tuple) and value:
        if isinstance(value[0], Mapping):
            yield _chat_tokens(value, tokenizer)
        elif isinstance(value[0], int):
            yield _strip_padding(_checked(list(value)), getattr(tokenizer, "pad_token_id", None))
        else:
            for item in value:
                yield from _flatten(item, tokenizer)
    elif value not in (None, [], (), {}) and value == value:  # pandas spells an empty cell as NaN
        raise ValueError(
            f"found {type(value).__name__} {value!r:.40} where text should be. Rows must hold strings, chats or "
            "token ids; if they are in another column, pass `dataset_column` (`--dataset-column`)."
        )


def _id_rows(value: Any) -> list[list[int]]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise ValueError(f"found {value!r:.40} among `input_ids` or `attention_mask`. Pass tensors or lists.")
    if value and not isinstance(value[0], int | float):
        return [row for item in value for row in _id_rows(item)]
    return [list(value)]


def _checked(ids: list[int]) -> list[int]:
    for token in ids:
        if type(token) is not int or token < 0:
            raise ValueError(f"{token!r:.40} is not a token id. Pass the tokenizer's `input_ids`, or the text.")
    return ids


def _strip_padding(ids: list[int], pad: int | None) -> list[int]:
    """Only the ends are padding: the same token often closes a text or a turn further in."""
    kept = [position for position, token in enumerate(ids) if token != pad]
    return ids[kept[0] : kept[-1] + 1] if kept else []


def _chat_tokens(turns: Sequence[Any], tokenizer: Any) -> list[int]:
    chat = []
    for turn in turns:
        if isinstance(turn, Mapping) and {"from", "value"} <= turn.keys():
            turn = {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        if not isinstance(turn, Mapping) or "role" not in turn or not {"content", "tool_calls"} & turn.keys():
            raise ValueError(f"{turn!r:.60} is not a turn of a chat. Give each turn a 'role' and a 'content'.")
        chat.append(turn)
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("it holds chats, which need a tokenizer with a chat template. Pass one, or plain text.")
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception as error:  # a template is a program, and raises what it likes
        raise ValueError(f"the chat template refused a chat ({error}). Correct it, or pass plain text.") from error
    return tokenizer(well_formed(text), add_special_tokens=False, verbose=False)["input_ids"]
