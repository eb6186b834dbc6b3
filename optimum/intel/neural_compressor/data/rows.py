"""Turns rows of any kind into pieces of text and lists of token ids."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch

from ..notices import say_once
from .columns import UnusedColumns, choose_column, is_filled, listed, words
from .tokenizer import well_formed

_SAMPLE_ROWS = 100
_BESIDE_A_CHAT = ("tools", "documents")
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
    for value in _values(rows, tokenizer, column):
        for piece in _flatten(value, tokenizer):
            if tokenizer is None and isinstance(piece, str) and piece.strip():
                raise ValueError("it holds text, and there is no tokenizer. Pass `tokenizer`, or rows of token ids.")
            if isinstance(piece, list | Passage):
                yield piece
            elif piece.strip():
                yield separator + well_formed(piece)
                separator = "\n\n"


def _values(rows: Iterator[Any], tokenizer: Any, column: str | None) -> Iterator[Any]:
    """The text cell of each dict row, and other rows as they are."""
    name, unused = None, UnusedColumns("reading the dataset's text")
    for row in rows:
        if isinstance(row, Mapping) and row:
            sample = [row, *islice(rows, 0 if column is None and "input_ids" in row else _SAMPLE_ROWS)]
            records = [item for item in sample if isinstance(item, Mapping)]
            name = choose_column(records, column)
            unused.note(records, {key for record in records for key in _used(record, name, tokenizer)})
            rows = chain(sample, rows)
            break
        yield row
    for row in rows:
        if not isinstance(row, Mapping):
            yield row
            continue
        used = _used(row, name, tokenizer)
        # Some writers leave out the key of a null, but other text must not vanish.
        if name not in row and any(words(cell) >= 3 for cell in row.values()):
            raise ValueError(f"a row has {list(row)} but no {name!r}. Give all rows the same text column.")
        unused.note([row], used)
        if "attention_mask" in used[1:]:
            yield _Masked(row[name], row["attention_mask"])
        elif used[1:]:
            yield _chat_tokens(row[name], tokenizer, {key: row[key] for key in used[1:]})
        else:
            yield row.get(name)


def _used(row: Mapping[Any, Any], name: Any, tokenizer: Any) -> list[Any]:
    """The column of text, and then those that go with it."""
    cell, beside = row.get(name), []
    if name == "input_ids" and name in row:
        beside = ["attention_mask"]
    elif isinstance(cell, list | tuple) and cell and isinstance(cell[0], Mapping):
        beside = [key for key in _BESIDE_A_CHAT if _template_reads(tokenizer, key)]
    return [name, *(key for key in beside if key != name and is_filled(row.get(key)))]


class _Masked:
    """Rows of token ids, and the attention mask that tells their padding."""

    def __init__(self, ids: Any, mask: Any) -> None:
        self.ids, self.mask = _id_rows(ids), _id_rows(mask)
        if list(map(len, self.ids)) != list(map(len, self.mask)):
            raise ValueError("`input_ids` and `attention_mask` differ in shape. Pass them as the tokenizer made them.")


def _flatten(value: Any, tokenizer: Any) -> Iterator[str | list[int]]:
    if isinstance(value, list | tuple) and value and torch.is_tensor(value[0]):
        # A row or a batch of (inputs, labels) differs from a list of rows in its type or its depth.
        is_one = isinstance(value, tuple) or value[0].ndim == 2
        if is_one and len(value) > 1:
            say_once(f"the dataset's rows have {len(value)} items, of which only the first is used, as token ids.")
        value = value[0] if is_one else [row.tolist() for row in value]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        yield value
    elif isinstance(value, _Masked):
        for ids, mask in zip(value.ids, value.mask, strict=True):
            yield _checked([token for token, kept in zip(ids, mask, strict=True) if kept])
    elif isinstance(value, list | tuple) and value:
        if isinstance(value[0], Mapping):
            yield _chat_tokens(value, tokenizer, {})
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


def _template_reads(tokenizer: Any, key: Any) -> bool:
    return str(key) in str(getattr(tokenizer, "chat_template", None) or "")


def _chat_tokens(turns: Sequence[Any], tokenizer: Any, beside: Mapping[str, Any]) -> list[int]:
    chat = []
    for turn in turns:
        if isinstance(turn, Mapping) and {"from", "value"} <= turn.keys():
            rest = {key: cell for key, cell in turn.items() if key not in ("from", "value")}
            turn = rest | {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        if not isinstance(turn, Mapping) or "role" not in turn or not {"content", "tool_calls"} & turn.keys():
            raise ValueError(f"{turn!r:.60} is not a turn of a chat. Give each turn a 'role' and a 'content'.")
        chat.append(turn)
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("it holds chats, which need a tokenizer with a chat template. Pass one, or plain text.")
    filled = {str(key) for turn in chat for key, cell in turn.items() if is_filled(cell)} - {"role", "content"}
    if unused := sorted(key for key in filled if not _template_reads(tokenizer, key)):
        say_once(f"the chat template does not use {listed(unused)} of the dataset's turns.")
    try:
        # A table holds tools as JSON, since their schemas differ.
        beside = {key: json.loads(cell) if isinstance(cell, str) else cell for key, cell in beside.items()}
        text = tokenizer.apply_chat_template(chat, tokenize=False, **beside)
    except Exception as error:  # a template is a program, and raises what it likes
        raise ValueError(f"the chat template refused a chat ({error}). Correct it, or pass plain text.") from error
    return tokenizer(well_formed(text), add_special_tokens=False, verbose=False)["input_ids"]
