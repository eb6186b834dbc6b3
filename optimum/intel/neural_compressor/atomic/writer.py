"""Writing a file or a folder so that, whenever the process stops, the old or the new one is there whole."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .lock import locked
from .room import beside
from .switch import WORK_FOLDER, files_in, settle, switch, sync


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yields a path in a folder of its own. What is written there takes the place of `target`, if all goes well."""
    with locked(target, wait=True), _empty_folder(beside(target, ".new")) as scratch:
        yield (staged := scratch / target.name)
        sync(staged)
        with suppress(OSError):
            shutil.copymode(target, staged)
        staged.replace(target)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Locks the folder `target`, and yields an empty one on its disk for `put_in_place`."""
    with locked(target, wait=True):
        settle(target)
        shutil.rmtree(beside(target, ".new"), ignore_errors=True)
        try:
            with _empty_folder(target / f"{WORK_FOLDER}.new" if target.exists() else beside(target, ".new")) as staged:
                yield staged
        finally:
            settle(target)  # Again, in case Ctrl-C came in the first.


def put_in_place(staged: Path, target: Path, stale: Collection[str] = ()) -> None:
    """The files of `staged` go into `target`, and those that `stale` names leave it, in one step. All others stay."""
    for name in files_in(staged):
        sync(staged / name)
    with locked(target, wait=True):
        if not target.exists():
            staged.rename(target)
            sync(target.parent)
            return
        settle(target)
        try:
            (target / WORK_FOLDER).mkdir()
            staged.rename(target / WORK_FOLDER / "new")
            switch(target, stale)
        finally:
            settle(target)


def recover(folder: Path) -> None:
    """Makes `folder` whole, if a process was killed while it moved files there."""
    if (folder / WORK_FOLDER).is_dir():
        with locked(folder, wait=True):
            settle(folder)


@contextmanager
def _empty_folder(path: Path) -> Iterator[Path]:
    shutil.rmtree(path, ignore_errors=True)
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
