"""Room on disk for what is written beside its place first, and then renamed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The name of all that we leave on disk only for a while starts with this.
PREFIX = ".optimum-inc-"


def check_room(given: str | os.PathLike[str], folder: Path, needed_bytes: int = 0) -> None:
    """Raises if nothing can be written in `folder`, which need not exist yet. The error names what was `given`."""
    nearest = _nearest(folder)
    try:
        tempfile.TemporaryFile(prefix=PREFIX, dir=nearest).close()
    except OSError as error:
        raise type(error)(f"{given} can't be written: {error.strerror} in {nearest}.") from error
    if (free := shutil.disk_usage(nearest).free) < needed_bytes:
        raise OSError(f"{given} needs {needed_bytes / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free.")


def scratch_in(folder: Path | None) -> tempfile.TemporaryDirectory[str]:
    """On the disk that `folder` is or will be on. Without one, in the system's temporary folder."""
    return tempfile.TemporaryDirectory(prefix=PREFIX, dir=folder and _nearest(folder))


def beside(path: Path, suffix: str) -> Path:
    """A hidden name that is the same in every run, so that one clears away what a killed one left."""
    return path.with_name(f"{PREFIX}{os.fsdecode(os.fsencode(path.name)[:200])}{suffix}")


@contextmanager
def made_if_used(folder: Path) -> Iterator[None]:
    """Makes `folder` and its parents. Those that are new and stay empty are removed again."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in missing:
                path.rmdir()


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
