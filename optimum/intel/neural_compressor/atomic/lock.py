"""One writer at a time for each output. The system releases the lock of a process that dies."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..notices import logger
from .room import PREFIX, beside, check_room, made_if_used

SILENT_SECONDS = 5
# By process and thread: a run locks its output, and then saves there.
_held: set[tuple[int, int, Path]] = set()


@contextmanager
def locked(output: str | os.PathLike[str], wait: bool = False) -> Iterator[None]:
    """`output` is a file or folder, and need not exist. If another writer has it, raises, or with `wait` waits."""
    target = Path(output).expanduser().resolve()
    if (holder := (os.getpid(), threading.get_ident(), target)) in _held:
        yield
        return
    path = _lock_file(target)
    check_room(output, path.parent)
    with made_if_used(path.parent):
        lock = FileLock(path)
        try:
            lock.acquire(timeout=SILENT_SECONDS if wait else 0)
        except Timeout:
            if not wait:
                raise BlockingIOError(f"Another run is writing {output}: let it end, or give another output.") from None
            logger.warning("optimum-inc: waiting for another run that is writing %s.", output)
            lock.acquire()
        try:
            _held.add(holder)
            yield
        finally:
            _held.discard(holder)
            with suppress(OSError):  # While it is held. filelock tries again if it finds its file gone.
                path.unlink()
            lock.release()


def _lock_file(target: Path) -> Path:
    # Containers that share a volume each have their own folder around it.
    if target.is_dir() and (os.path.ismount(target) or not os.access(target.parent, os.W_OK)):
        return target / f"{PREFIX}lock"
    return beside(target, ".lock")
