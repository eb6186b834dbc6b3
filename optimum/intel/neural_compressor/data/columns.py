"""Finds the column that holds the text, and names those that are left."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..notices import say_once

# In order of preference: a whole chat says more than its prompt.
TEXT_NAMES = (
    *("text", "messages", "conversations", "conversation"),
    *("content", "prompt", "code", "sentence", "document"),
)
# Thai, Japanese and Chinese have no spaces, so two of their characters count as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_EXPONENT = re.compile(r"(?<=\d)[eE](?=[-+]?\d+\s*$)")
_ASK_FOR_COLUMN = "Pass one as `dataset_column` (`--dataset-column`)."


def plain_name(name: Any) -> str:
    """Without letter case, spaces, and the number that a table gives to a name that it has twice."""
    return re.sub(r" \(\d+\)$", "", str(name).strip().casefold())


def named(names: Iterable[Any], *wanted: Any) -> list[Any]:
    return [name for name in names if plain_name(name) in map(plain_name, wanted)]


def find_column(names: Iterable[Any], wanted: Any) -> Any:
    """The one that a user means by `wanted`, or None."""
    found = named(names, wanted)
    return wanted if wanted in found else found[0] if len(found) == 1 else None


def listed(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))


def is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell.strip())
    return cell is not None and not (isinstance(cell, float) and cell != cell)  # pandas spells an empty cell as NaN


def words(value: Any) -> int:
    """Roughly how many words a cell starts with. Numbers and dates have none."""
    if isinstance(value, str):
        return sum(any(map(str.isalpha, word)) for word in _WORD.findall(_EXPONENT.sub("", value[:200])))
    if isinstance(value, Mapping):
        return words(value.get("content", value.get("value")))
    return sum(map(words, value[:8])) if isinstance(value, list | tuple) else 0


def is_prose(cells: Sequence[Any]) -> bool:
    """Whether the cells read as sentences, and not as labels, names or identifiers."""
    counts = [words(cell) for cell in cells if is_filled(cell)]
    return bool(counts) and sum(counts) >= 3 * len(counts)


def choose_column(rows: Sequence[Mapping[Any, Any]], column: str | None) -> Any:
    names = list(dict.fromkeys(name for row in rows for name in row))
    if column is not None:
        if (found := find_column(names, column)) is None:
            raise ValueError(f"it has no column {column!r}, only {listed(names)}. {_ASK_FOR_COLUMN}")
        return found
    if "input_ids" in names:
        return "input_ids"
    cells = {name: [row.get(name) for row in rows] for name in names}
    textual = [name for name in names if is_prose(cells[name])]
    textual = textual or [name for name in names if any(map(words, cells[name]))]
    # A "code" is as often a product's or a country's as it is a program.
    known = (named(textual if name == "code" else names, name) for name in TEXT_NAMES)
    candidates = next(filter(None, known), textual)
    if len(candidates) != 1:
        raise ValueError(f"it is not clear which of the columns {listed(names)} holds the text. {_ASK_FOR_COLUMN}")
    return candidates[0]


class UnusedColumns:
    """Names each column that holds something and is not read, once."""

    def __init__(self, reader: str) -> None:
        self.reader = reader
        self.seen: set[Any] = set()

    def note(self, rows: Iterable[Mapping[Any, Any]], used: Iterable[Any]) -> None:
        used = list(used)
        filled = dict.fromkeys(name for row in rows for name, cell in row.items() if is_filled(cell))
        if new := [name for name in filled if name not in used and name not in self.seen]:
            self.seen.update(new)
            taken = listed(name for name in filled if name in used)
            say_once(f"{self.reader} does not use {listed(new)}" + (f", only {taken}." if taken else "."))
