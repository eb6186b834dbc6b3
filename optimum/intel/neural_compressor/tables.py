"""Tables in the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from prettytable import PrettyTable


def format_table(titles: Sequence[str], rows: Iterable[Sequence[Any]], left: Iterable[str] = ("",)) -> str:
    """Columns are aligned to the right, but for those whose titles are in `left`."""
    table = PrettyTable(titles, border=False)
    table.left_padding_width, table.right_padding_width = 0, 2
    table.align = {title: "l" if title in left else "r" for title in titles}
    table.add_rows(list(map(list, rows)))
    return "\n".join(line.rstrip() for line in table.get_string().splitlines())
