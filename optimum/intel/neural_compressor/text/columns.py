"""Finds the column that holds the text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# In order of preference: a whole chat says more than its prompt.
_NAMES = ("text", "messages", "conversations", "conversation", "content", "prompt", "code", "sentence", "document")
# Thai, Japanese and Chinese have no spaces, so two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_ASK_FOR_COLUMN = "Pass one as `dataset_column` (`--dataset-column`)."


def is_text_name(name: Any, column: str | None) -> bool:
    return _plain(name) in _NAMES or (column is not None and _plain(name) == _plain(column))


def words(value: Any) -> int:
    """Roughly how many words a cell starts with. Numbers and dates have none."""
    if isinstance(value, str):
        return sum(any(map(str.isalpha, word)) for word in _WORD.findall(value[:200]))
    if isinstance(value, Mapping):
        return words(value.get("content", value.get("value")))
    return sum(map(words, value[:8])) if isinstance(value, list | tuple) else 0


def is_prose(cells: Sequence[Any]) -> bool:
    """Whether the cells read as sentences, and not as labels, names or identifiers."""
    counts = [words(cell) for cell in cells if cell is not None and not (isinstance(cell, str) and not cell)]
    return bool(counts) and sum(counts) >= 3 * len(counts)


def choose_column(rows: Sequence[Mapping[Any, Any]], column: str | None) -> Any:
    names = list(dict.fromkeys(name for row in rows for name in row))
    by_plain_name = {_plain(name): name for name in reversed(names)}
    listed = ", ".join(map(repr, names))
    if column is not None:
        if _plain(column) not in by_plain_name:
            raise ValueError(f"it has no column {column!r}, only {listed}. {_ASK_FOR_COLUMN}")
        return column if column in names else by_plain_name[_plain(column)]
    if "input_ids" in names:
        return "input_ids"
    cells = {name: [row.get(name) for row in rows] for name in names}
    textual = [name for name in names if is_prose(cells[name])]
    textual = textual or [name for name in names if any(map(words, cells[name]))]
    for known in _NAMES:
        # A "code" is as often a product's or a country's as it is a program.
        if known in by_plain_name and (known != "code" or by_plain_name[known] in textual):
            return by_plain_name[known]
    if len(textual) != 1:
        raise ValueError(f"it is not clear which of the columns {listed} holds the text. {_ASK_FOR_COLUMN}")
    return textual[0]


def _plain(name: Any) -> str:
    return str(name).strip().casefold()
