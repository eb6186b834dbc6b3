"""Opening a user's text file, in whichever encoding an editor or a spreadsheet saved it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from .notices import say_once

_SAMPLE = 1 << 20  # bytes
_READ = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Any bytes pass for cp1252, so these are candidates only in order to be refused.
_REFUSED = (
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac-roman"),
    *("cp932", "cp949", "gb18030", "big5"),
)
_SAVE_AS_UTF8 = "Save it as UTF-8 text."


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        sample = raw.read(_SAMPLE + 1)
    found = chardet.detect(sample, max_bytes=_SAMPLE, include_encodings=_READ + _REFUSED, compat_names=False)
    # To chardet, text with many control characters, such as a coloured log, has no encoding.
    if (encoding := found["encoding"] or "utf-8") not in _READ:
        raise ValueError(f"it looks like {encoding}, and not UTF-8, UTF-16 or cp1252. {_SAVE_AS_UTF8}")
    if encoding == "cp1252":  # Unlike Unicode's encodings, it has no mark to be sure by.
        say_once(f"{path} is not UTF-8, so it is read as Windows' cp1252.")
    try:
        with path.open(encoding="utf-8" if encoding == "ascii" else encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"it has bytes that are not {error.encoding} ({error.reason}). {_SAVE_AS_UTF8}") from error
