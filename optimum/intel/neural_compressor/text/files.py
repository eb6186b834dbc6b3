"""One reader a file format. Each yields rows, and reads no further than it is asked to."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from .columns import is_text_name
from .rows import Passage, is_one_row
from .tables import read_table

_CHUNK = 1 << 16
_SAVE_AS_UTF8 = "it is binary, or its text is not UTF-8. Save it as UTF-8 text."


def read_file(path: Path, column: str | None) -> Iterator[Any]:
    suffix = path.suffix.lower()
    formats = f"a {', '.join(_TEXT_READERS)} or .parquet file"
    if path.is_dir():
        raise IsADirectoryError(f"it is a folder. Pass {formats}, or a loaded Dataset.")
    if suffix == ".parquet":
        yield from _read_parquet(path)
    elif suffix in _TEXT_READERS:
        try:
            with path.open(encoding="utf-8-sig") as file:
                if "\0" in file.read(_CHUNK):
                    raise ValueError(_SAVE_AS_UTF8)
                file.seek(0)
                yield from _TEXT_READERS[suffix](file, column)
        except UnicodeDecodeError as error:
            raise ValueError(_SAVE_AS_UTF8) from error
    elif suffix in (".pkl", ".pickle", ".pt", ".pth"):
        raise ValueError(f"pickles can run code, so they are not opened. Pass the loaded rows, or {formats}.")
    else:
        raise ValueError(f"its extension is not a known one. Pass {formats}.")


def _read_text(file: TextIO, column: str | None) -> Iterator[Passage]:
    chunks = iter(partial(file.read, _CHUNK), "")
    if any(chunk.strip() for chunk in chunks):  # whitespace has tokens too, but is no text
        file.seek(0)
        yield from map(Passage, chunks)


def _read_json_lines(file: TextIO, column: str | None) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON ({error.msg}). Write one JSON value a line.") from error


def _read_json(file: TextIO, column: str | None) -> Iterator[Any]:
    lines = filter(str.strip, file)
    first, second = next(lines, ""), next(lines, "")
    file.seek(0)
    if not first or (second and _is_json(first)):  # `Dataset.to_json` writes JSON lines under this extension
        yield from _read_json_lines(file, column)
        return
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error}). Write a list of strings, chats or objects.") from error
    if isinstance(document, dict) and not any(is_text_name(name, column) for name in document):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1 and "input_ids" not in document:  # a wrapper, such as {"version": 1, "data": [...]}
            document = lists[0]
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


_TEXT_READERS: dict[str, Callable[[TextIO, str | None], Iterator[Any]]] = {
    ".txt": _read_text,
    ".md": _read_text,
    ".csv": partial(read_table, usual_delimiter=","),
    ".tsv": partial(read_table, usual_delimiter="\t"),
    ".json": _read_json,
    ".jsonl": _read_json_lines,
}
