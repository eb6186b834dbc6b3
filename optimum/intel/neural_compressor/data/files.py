"""One reader a file format. Each yields rows, and reads no further than it is asked to."""

import json
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ..encoding import open_text
from ..notices import say_once
from .columns import TEXT_NAMES, listed, named
from .rows import Passage, is_one_row
from .tables import read_table

_CHUNK = 1 << 16


def read_file(path: Path, expected: Collection[str] = ()) -> Iterator[Any]:
    """`expected` are names of columns that the caller knows of, by which a header is told from a first row."""
    suffix = path.suffix.lower()
    formats = f"a {', '.join(_TEXT_READERS)} or .parquet file"
    if path.is_dir():
        raise IsADirectoryError(f"it is a folder. Pass {formats}, or a loaded Dataset.")
    if suffix == ".parquet":
        yield from _read_parquet(path)
    elif suffix in _TEXT_READERS:
        with open_text(path) as file:
            yield from _TEXT_READERS[suffix](file, expected)
    elif suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise ValueError(f"pickles can run code, so they are not opened. Pass the loaded rows, or {formats}.")
    else:
        raise ValueError(f"its extension is not a known one. Pass {formats}.")


def _read_text(file: TextIO, expected: Collection[str]) -> Iterator[Passage]:
    chunks = iter(partial(file.read, _CHUNK), "")
    if any(chunk.strip() for chunk in chunks):  # whitespace has tokens too, but is no text
        file.seek(0)
        yield from map(Passage, chunks)


def _read_json_lines(file: TextIO, expected: Collection[str]) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}). Write one JSON value a line.") from error


def _read_json(file: TextIO, expected: Collection[str]) -> Iterator[Any]:
    lines = filter(str.strip, file)
    first, second = next(lines, ""), next(lines, "")
    file.seek(0)
    if not first or (second and _is_json(first)):  # `Dataset.to_json` writes JSON lines under this extension
        yield from _read_json_lines(file, expected)
        return
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error}). Write a list of strings, chats or objects.") from error
    if isinstance(document, dict) and not named(document, *TEXT_NAMES, *expected):
        lists = [name for name, value in document.items() if isinstance(value, list)]
        if len(lists) == 1 and "input_ids" not in document:  # a wrapper, such as {"version": 1, "data": [...]}
            wrapper, document = document, document.pop(lists[0])
            if wrapper:
                say_once(f"the rows of {file.name} are those of {lists[0]!r}, and {listed(wrapper)} is not used.")
    yield from document if isinstance(document, list) and not is_one_row(document) else [document]


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def _read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            # Without a buffer size, a whole row group is read at once, and a file may be a single one.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError("it is not Parquet, or it is damaged. Write or download it again.") from error


_TEXT_READERS: dict[str, Callable[[TextIO, Collection[str]], Iterator[Any]]] = {
    ".txt": _read_text,
    ".md": _read_text,
    ".csv": partial(read_table, usual_delimiter=","),
    ".tsv": partial(read_table, usual_delimiter="\t"),
    ".json": _read_json,
    ".jsonl": _read_json_lines,
}
