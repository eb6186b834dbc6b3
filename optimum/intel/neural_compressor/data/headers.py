"""Tells a table's header from its first row of data. In doubt it is data, so that no line is lost."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection

from .columns import TEXT_NAMES, is_prose, named, words

Rows = list[list[str]]

_TITLE_ROWS = 10
_COMMON_LABEL = 5  # rows
_STRAY_WORDS = 0.1  # of a column of numbers, such as n/a
_USUAL_NAMES = (
    *TEXT_NAMES,
    *("label", "labels", "id", "idx", "index", "sentence1", "question1", "premise", "texts", "sentences"),
    *("review", "reviews", "tweet", "tweets", "comment", "comments", "message", "description", "utterance", "phrase"),
    *("title", "headline", "body", "article", "abstract", "question", "query", "instruction", "input"),
)
_SNAKE_CASE = re.compile(r"[^\W_]+(_[^\W_]+)+")


def known_names(row: list[str], expected: Collection[str]) -> list[str]:
    """An expected number is no name: it says which column of a file without a header is meant."""
    return [cell for cell in named(row, *_USUAL_NAMES, *expected) if words(cell)]


def _sure_names(row: list[str], expected: Collection[str]) -> list[str]:
    return [cell for cell in named(row, "text", *expected) if words(cell)]


def known_header(rows: Rows, expected: Collection[str]) -> int | None:
    """The place of the row that has a usual or an expected name."""
    found = (at for at, row in enumerate(rows[:_TITLE_ROWS]) if known_names(row, expected))
    return next((at for at in found if may_be_header(rows, at, expected)), None)


def check_lone_column(rows: Rows, expected: Collection[str]) -> None:
    """Titles above a lone column look just like its texts."""
    for above, row in enumerate(rows[1:_TITLE_ROWS], 1):
        if len(row) == 1 and _sure_names(row, expected):
            raise ValueError(
                f"it is not clear whether {row[0]!r} is its header, since {above} line(s) stand above it. "
                "Make the header the first line."
            )


def unknown_header(rows: Rows) -> int | None:
    """The place of a row of words that the columns below can't have as values."""
    width = usual_width(rows)[0]
    counted = [str(i) for i in range(width)]
    if width > 1 and rows[0] in (counted, ["", *counted[:-1]]) and any(map(is_prose, _columns(rows[1:], width))):
        return 0  # as pandas names columns
    used = max((i + 1 for cells in rows for i, cell in enumerate(cells[:width]) if cell.strip()), default=0)
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        # A title, or a heading over several columns, leaves cells empty. pandas leaves only the first one empty.
        if len(row) < used or not all(map(words, row[1:used])) or (row[0] and not words(row[0])):
            continue
        columns = _columns(rows[at + 1 :], width)
        # A short text looks like a name, so one column of sentences proves nothing.
        prose = [name.strip() for name, cells in zip(row, columns, strict=False) if is_prose(cells)]
        is_named = len(prose) > 1 or any(map(_SNAKE_CASE.fullmatch, prose))
        if (is_named or (width > 1 and any(map(_is_closed, columns)))) and may_be_header(rows, at, ()):
            return at
    return None


def may_be_header(rows: Rows, at: int, expected: Collection[str]) -> bool:
    """Names are short, don't come back as values as labels do, and have at most titles above them."""
    row = rows[at]
    below = [cells for cells in rows[at + 1 :] if cells != row]
    if not all(words(cell) <= 3 or cell in expected for cell in row):
        return False
    if not known_names(row, expected) and any(cell.endswith((".", "!", "?")) for cell in row):
        return False
    recurring = [name for cells in below for name, cell in zip(row, cells, strict=False) if name == cell]
    has_label = filled(recurring) or (filled(row) == 2 and sum(words(cell) > 0 for cell in row) < 2)
    # A number may be a column's name only beside a name that leaves no doubt.
    if any(map(words, recurring)) or (has_label and not _sure_names(row, expected)):
        return False
    # In a lone column, "nice, content" is a text.
    is_split = len(row) == 1 or 2 * sum(len(cells) > 1 for cells in below) >= len(below)
    return is_split and all(filled(title) < filled(row) for title in rows[:at])


def usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    width, times = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return (width, times / len(rows)) if 2 * times > len(rows) else (1, 0.0)


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _columns(rows: Rows, width: int) -> Rows:
    return [[cells[i] for cells in rows if i < len(cells)] for i in range(width)]


def _is_closed(cells: list[str]) -> bool:
    """Whether a column is of numbers, or of a few common labels, so that a new word is none of its values."""
    counts = Counter(unicodedata.normalize("NFKC", cell).strip().casefold() for cell in cells if cell.strip())
    are_labels = len(counts) > 1 and min(counts.values()) >= _COMMON_LABEL
    worded = sum(times for cell, times in counts.items() if words(cell))
    return are_labels or (bool(counts) and worded <= _STRAY_WORDS * counts.total())
