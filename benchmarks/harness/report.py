"""What a benchmark prints. Standard output is Markdown, and progress goes to standard error."""

import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

Row = dict[str, str]


def print_table(rows: Iterable[Row]) -> None:
    """Each row maps headings to cells, and may leave some out."""
    rows = list(rows)
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    table = Table(*map(_cell, headings), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(_cell(row.get(heading, "")) for heading in headings))
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)  # Markdown can't wrap a row.


def machine() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = name[1] if name else platform.machine()
    return f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def progress(text: str) -> None:
    print(text, file=sys.stderr)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")
