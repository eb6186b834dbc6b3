"""Room on disk for what is written beside its place first, and then renamed."""

import os
import shutil
import tempfile
from pathlib import Path


def check_room(given: str | os.PathLike[str], folder: Path, needed_bytes: int = 0) -> None:
    """Raises if nothing can be written in `folder`, which need not exist yet. The error names what was `given`."""
    nearest = _nearest(folder)
    try:
        scratch_in(nearest).cleanup()
    except OSError as error:
        raise type(error)(f"{given} can't be written: {error.strerror} in {nearest}.") from error
    if (free := shutil.disk_usage(nearest).free) < needed_bytes:
        raise OSError(f"{given} needs {needed_bytes / 1e6:,.0f} MB, but its disk has {free / 1e6:,.0f} MB free.")


def scratch_in(folder: Path | None) -> tempfile.TemporaryDirectory[str]:
    """On the disk that `folder` is or will be on. Without one, in the system's temporary folder."""
    return tempfile.TemporaryDirectory(prefix=".optimum-inc-", dir=folder and _nearest(folder))


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
