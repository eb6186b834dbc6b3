"""Reads csv and tsv files, whose delimiter, quoting and header are told from their first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any, TextIO

from .columns import is_prose, is_text_name, words

_SAMPLE = 1 << 20  # characters
_LONGEST_CELL = 1 << 26  # the csv module's own limit is shorter than many documents
_TITLE_ROWS = 10
_DELIMITERS = "\t;,|"  # a tie goes to the one that is rarer in prose
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')

Rows = list[list[str]]


def read_table(file: TextIO, column: str | None, usual_delimiter: str) -> Iterator[dict[str, str]]:
    """One dict a row. Without a header, the columns are named "1", "2" and so on."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    sample = file.read(_SAMPLE)
    file.seek(0)
    dialect, rows, header_at = _layout(sample, column, usual_delimiter)
    if not rows:
        return
    header = None if header_at is None else rows[header_at]
    names = header or [""] * _usual_width(rows)[0]
    # Numbers stand in for missing and repeated names, so that no column hides another.
    names = [name.strip() if name.strip() and name not in names[:i] else str(i + 1) for i, name in enumerate(names)]
    if len(names) == 1:  # its commas are part of the text, and so are the spaces after them
        dialect["skipinitialspace"] = False
    titles = takewhile(lambda cells: _filled(cells) < min(2, len(names)) and not is_prose(cells), rows[:_TITLE_ROWS])
    start = len(list(titles)) if header_at is None else header_at + 1

    reader = csv.reader(file, strict=True, **dialect)
    try:
        for cells in islice(filter(_is_filled, reader), start, None):
            if len(names) == 1:  # nobody quotes the commas of a lone column
                cells = [dialect["delimiter"].join(cells)]
            if _is_filled(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells for {len(names)} columns")
            if cells != header:  # files that were joined repeat it
                yield dict(zip(names, cells + [""] * len(names), strict=False))
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num} is malformed ({error}). Put each text in double quotes and double the quotes "
            "in it, or save plain text as .txt."
        ) from error


def _layout(sample: str, column: str | None, usual_delimiter: str) -> tuple[dict[str, Any], Rows, int | None]:
    """The csv dialect, the first filled rows, and which of them is the header."""
    tables = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        dialect = _dialect(sample, delimiter)
        rows = list(islice(filter(_is_filled, csv.reader(io.StringIO(sample), **dialect)), 200))
        tables.append((dialect, rows))
    for dialect, rows in tables:
        for at, row in enumerate(rows[:_TITLE_ROWS]):
            if any(is_text_name(cell, column) for cell in row) and _is_header(rows, at, column):
                return dialect, rows, at

    def regularity(table: tuple[dict[str, Any], Rows]) -> tuple[float, int]:
        width, share = _usual_width(table[1])
        delimiter = table[0]["delimiter"]
        # Prose has commas and semicolons of its own, so an unexpected delimiter needs more proof.
        plausible = width > 1 and share > (0.5 if delimiter in (usual_delimiter, "\t") else 0.8)
        return (share, -_DELIMITERS.index(delimiter)) if plausible else (0, 0)

    dialect, rows = tables[0] if usual_delimiter == "\t" and "\t" in sample else max(tables, key=regularity)
    return dialect, rows, _unknown_header(rows)


def _unknown_header(rows: Rows) -> int | None:
    """The row of names, if there is one, that stands above sentences or numbers without being either."""
    width = _usual_width(rows)[0]
    used = max((i + 1 for cells in rows for i, cell in enumerate(cells[:width]) if cell.strip()), default=0)
    for at, row in enumerate(rows[:_TITLE_ROWS]):
        # A title, or a heading over several columns, leaves cells empty. pandas leaves only the first one empty.
        if len(row) < used or not all(map(words, row[1:used])) or (row[0] and not words(row[0])):
            continue
        columns = [[cells[i] for cells in rows[at + 1 :] if i < len(cells)] for i in range(width)]
        differs = any(is_prose(cells) or (any(cells) and not any(map(words, cells))) for cells in columns)
        sentence = any(cell.endswith((".", "!", "?")) for cell in row) or (width == 1 and words(row[0]) > 1)
        if differs and not sentence and _is_header(rows, at, None):
            return at
    return None


def _dialect(sample: str, delimiter: str) -> dict[str, Any]:
    if delimiter != "\t":
        first_line = sample.partition("\n")[0]
        spaced = first_line.count(delimiter) == first_line.count(delimiter + " ") > 0
        return {"delimiter": delimiter, "skipinitialspace": spaced and not is_prose(first_line.split(delimiter))}
    # Spreadsheets quote the cells of a tsv file. In most corpora a quote is just a character, often left unclosed.
    quoted = _QUOTED_CELL.findall(sample)
    stray = _QUOTED_CELL.sub("", sample).count('"')
    cut_short = len(sample) == _SAMPLE and stray < len(quoted)
    spans_rows = any("\t" in cell and "\n" in cell for cell in quoted) and not any('""' in cell for cell in quoted)
    uses_quoting = quoted and (not stray or cut_short) and not spans_rows
    return {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if uses_quoting else csv.QUOTE_NONE}


def _is_header(rows: Rows, at: int, column: str | None) -> bool:
    """Names are short, don't come back as values as labels do, and have at most titles above them."""
    row = rows[at]
    below = [cells for cells in rows[at + 1 :] if cells != row]
    short = all(words(cell) <= 3 or cell == column for cell in row)
    comes_back = any(words(name) and name == cell for cells in below for name, cell in zip(row, cells, strict=False))
    return short and not comes_back and all(_filled(title) < _filled(row) for title in rows[:at])


def _usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    width, times = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return (width, times / len(rows)) if 2 * times > len(rows) else (1, 0.0)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_filled(cells: list[str]) -> bool:
    return _filled(cells) > 0
