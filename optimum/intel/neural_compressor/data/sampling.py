"""Rows drawn at random from a local file, a folder of images or sound, or a dataset on the Hub."""

import heapq
import os
import random
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from .columns import is_filled
from .files import read_file
from .media import media_files, read_media
from .sources import describe, first_line, is_hub_name

# Leading zeros mark a code, and not a number.
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def is_local(source: str | os.PathLike[str]) -> bool:
    """A folder that holds no images or sound is for the `datasets` library to read, as a name on the Hub is."""
    path = Path(source).expanduser()
    if path.is_dir():
        return bool(media_files(path))
    return path.exists() or not (isinstance(source, str) and is_hub_name(source))


def local_rows(source: str | os.PathLike[str], count: int | None, seed: int) -> list[dict[str, Any]]:
    """At most `count`, in random order. A line of plain text is a row with the column `text`."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{describe(source)} is no file or folder, and no name of a dataset on the Hub.")
    if path.is_dir():
        return [read_media(file) for file in _drawn(media_files(path), count, seed)]
    with _naming(source):
        rows = _drawn(file_rows(path), count, seed)
        if not rows:
            raise ValueError("it is empty.")
    names = list(dict.fromkeys(name for row in rows for name in row))
    # A delimiter at the end of each line makes no column.
    names = [name for name in names if not str(name).isdigit() or any(is_filled(row.get(name)) for row in rows)]
    rows = [{name: row.get(name) for name in names} for row in rows]
    for name in names if path.suffix.lower() in (".csv", ".tsv") else ():  # Labels must be numbers to be collated.
        for pattern, kind in ((_WHOLE, int), (_DECIMAL, float)):
            if all(isinstance(row[name], str) and pattern.fullmatch(row[name].strip()) for row in rows):
                rows = [row | {name: kind(row[name])} for row in rows]
    return rows


def hub_dataset(name: str, configuration: str | None, count: int | None, seed: int, **options: Any) -> Any:
    """A `Dataset` of at most `count` rows. `options` are those of `load_dataset`."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, configuration, **options).shuffle(seed=seed)
        if options.get("streaming"):
            return list(islice(dataset, count))
    except Exception as error:  # the Hub, HTTP and file system layers share no base class
        cause = first_line(error)
        raise OSError(
            f"{name!r} is no file, no folder of images or sound, and no dataset that loads ({cause})."
        ) from error
    return dataset if count is None else dataset.select(range(min(count, len(dataset))))


def as_dataset(rows: list[dict[str, Any]]) -> Any:
    import datasets
    import pyarrow

    try:
        return datasets.Dataset.from_list(rows)
    except pyarrow.ArrowException as error:
        raise ValueError(f"The rows make no table, since a column holds values of several kinds: {error}") from error


def file_rows(path: Path, expected: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """All of them in order, each as a dict."""
    rows = read_file(path, expected)
    if path.suffix.lower() in (".txt", ".md"):
        yield from ({"text": line} for line in _lines(rows) if line.strip())
        return
    for row in rows:
        if not isinstance(row, dict):
            yield {"input_ids" if isinstance(row, list) and row and isinstance(row[0], int) else "text": row}
        elif path.suffix.lower() == ".json" and _is_columns(row):
            yield from (dict(zip(row, cells, strict=True)) for cells in zip(*row.values(), strict=True))
        else:
            yield row


def _is_columns(document: dict[str, Any]) -> bool:
    lengths = {len(cells) if isinstance(cells, list) else 0 for cells in document.values()}
    return len(lengths) == 1 and 0 not in lengths and any(isinstance(c[0], str | list) for c in document.values())


def _lines(passages: Iterable[str]) -> Iterator[str]:
    rest = ""
    for passage in passages:
        *lines, rest = (rest + passage).split("\n")
        yield from lines
    yield rest


def _drawn(items: Iterable[Any], count: int | None, seed: int) -> list[Any]:
    """Only `count` are in memory at a time."""
    draw = random.Random(seed).random
    if count is None:
        return sorted(items, key=lambda _: draw())
    return heapq.nsmallest(count, items, key=lambda _: draw())


@contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{describe(source)} can't be used: {error}") from error
