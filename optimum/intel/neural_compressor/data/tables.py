"""Reads csv and tsv files, whose delimiter, quoting and header are told from their first rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, TextIO

from ..notices import say_once
from .columns import is_prose, listed
from .headers import (
    Rows,
    check_lone_column,
    filled,
    known_header,
    known_names,
    may_be_header,
    unknown_header,
    usual_width,
)

_SAMPLE = 1 << 20  # characters
_LONGEST_CELL = 1 << 26  # the csv module's own limit is shorter than many documents
_DELIMITERS = "\t;,|"  # a tie goes to the one that is rarer in prose
_DELIMITER_LINE = re.compile(r"sep=(.)\n")  # Excel's
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"[^"]*(?:""[^"]*)*"(?![^\t\n])')


def read_table(file: TextIO, expected: Collection[str], usual_delimiter: str) -> Iterator[dict[str, str]]:
    """One dict a row. Without a header, the columns are named "1", "2" and so on, and every filled line is a row."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    sample = file.read(_SAMPLE)
    file.seek(0)
    if declared := _DELIMITER_LINE.match(sample):
        sample, usual_delimiter = sample.removeprefix(file.readline()), declared[1]
    dialect, rows, header_at = _layout(sample, expected, usual_delimiter)
    if not rows:
        return
    header = None if header_at is None else rows[header_at]
    names = _distinct(header or [""] * usual_width(rows)[0])
    if len(names) == 1:  # its commas are part of the text, and so are the spaces after them
        dialect["skipinitialspace"] = False
        if header is None:
            check_lone_column(rows, expected)
    start = 0 if header_at is None else header_at + 1
    _tell_layout(file.name, rows, header_at, expected)

    reader = csv.reader(file, strict=True, **dialect)
    try:
        for cells in islice(filter(_is_filled, reader), start, None):
            if len(names) == 1:  # nobody quotes the commas of a lone column
                cells = [dialect["delimiter"].join(cells)]
            if _is_filled(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells for {len(names)} columns")
            if cells == header:  # files that were joined repeat it
                say_once(f"{file.name} repeats its header, which is not used as a row.")
            else:
                yield dict(zip(names, cells + [""] * len(names), strict=False))
    except csv.Error as error:
        raise ValueError(
            f"line {reader.line_num + bool(declared)} is malformed ({error}). Put each text in double quotes and "
            "double the quotes in it, or save plain text as .txt."
        ) from error


def _tell_layout(name: str, rows: Rows, header_at: int | None, expected: Collection[str]) -> None:
    """Says what is left out, and what could have been read the other way."""
    first = rows[header_at or 0]
    if titles := [cell for cells in rows[: header_at or 0] for cell in cells if cell.strip()]:
        say_once(f"{name} has {listed(titles):.200} above its header, which is not used.")
    if header_at is not None and not known_names(first, expected):
        say_once(f"{name} is taken to have the header {listed(first):.200}.")
    elif header_at is None and may_be_header(rows, 0, ()):
        say_once(f"{listed(first):.200} in {name} is read as a row. If it is a header, name a column `text`.")


def _distinct(header: list[str]) -> list[str]:
    """A column's number stands in for a missing name, and follows a repeated one, so that none hides another."""
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell.strip() or str(number)
        names.append(f"{name} ({number})" if name in names else name)
    return names


def _layout(sample: str, expected: Collection[str], usual_delimiter: str) -> tuple[dict[str, Any], Rows, int | None]:
    """The csv dialect, the first filled rows, and which of them is the header."""
    tables = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        dialect = _dialect(sample, delimiter)
        rows = list(islice(filter(_is_filled, csv.reader(io.StringIO(sample), **dialect)), 200))
        tables.append((dialect, rows))
    for dialect, rows in tables:
        if (at := known_header(rows, expected)) is not None:
            return dialect, rows, at

    def regularity(table: tuple[dict[str, Any], Rows]) -> tuple[float, int]:
        width, share = usual_width(table[1])
        delimiter = table[0]["delimiter"]
        # Prose has commas and semicolons of its own, so an unexpected delimiter needs more proof.
        plausible = width > 1 and share > (0.5 if delimiter in (usual_delimiter, "\t") else 0.8)
        return (share, -_DELIMITERS.index(delimiter)) if plausible else (0, 0)

    dialect, rows = tables[0] if usual_delimiter == "\t" and "\t" in sample else max(tables, key=regularity)
    return dialect, rows, unknown_header(rows) if rows else None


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


def _is_filled(cells: list[str]) -> bool:
    return filled(cells) > 0
