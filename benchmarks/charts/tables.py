"""Reads the tables of a page of the manual."""

import re
from pathlib import Path

Row = dict[str, str]


def read_table(page: Path, first_heading: str) -> list[Row]:
    """The rows of the one table whose first heading starts so. Cells lose their bold and code marks."""
    tables = re.findall(r"(?:^\|.*\n)+", page.read_text(encoding="utf-8"), re.MULTILINE)
    found = [table.splitlines() for table in tables if table.startswith(f"| {first_heading}")]
    if len(found) != 1:
        raise ValueError(f"{page} has {len(found)} tables that start with {first_heading!r}, where a chart needs one.")
    headings, _, *rows = [[cell.strip() for cell in re.sub(r"[*`]", "", line).split("|")[1:-1]] for line in found[0]]
    return [dict(zip(headings, row, strict=True)) for row in rows]


def number(cell: str) -> float:
    return float(cell.replace(",", ""))
