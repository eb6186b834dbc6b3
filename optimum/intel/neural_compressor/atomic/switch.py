"""Replacing several files of a folder in one step, while the folder and its other files stay where they are.

    folder/config.json -> .optimum-inc-saving/current/config.json
    folder/.optimum-inc-saving/current -> old, and then new
    folder/.optimum-inc-saving/old/config.json      a hard link to the file as it was
    folder/.optimum-inc-saving/new/config.json

Each name first becomes such a link, which changes no content. One rename then turns `current`, and with it all names.
Last, each link gives way to its file. A name that one side lacks is a dangling link there, which reads as no file.

Without links, the old files move to `old` and the new ones into their places. `current` is then a plain file, made
between the two. The folder does not load meanwhile, since the files that loaders look for leave first and come last.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .room import PREFIX

WORK_FOLDER = f"{PREFIX}saving"
ENTRY_FILES = ("config.json", "model_index.json")


def files_in(folder: Path) -> list[str]:
    """At any depth, without following links."""
    walk = () if folder.is_symlink() else os.walk(folder)
    return sorted(Path(parent, name).relative_to(folder).as_posix() for parent, _, names in walk for name in names)


def switch(folder: Path, stale: Collection[str]) -> None:
    """The files of `WORK_FOLDER/new` take their places, and those named in `stale` go. `settle` must follow."""
    work = folder / WORK_FOLDER
    present = [name for name in stale if os.path.lexists(folder / name)]
    names = sorted({*files_in(work / "new"), *present}, key=_is_entry, reverse=True)
    _check_places(folder, names)
    for name in names:
        for parent in (folder, work / "old", work / "links"):
            (parent / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).exists() and (work / "new" / name).exists():
            with suppress(OSError):  # Not every file system has modes.
                shutil.copymode(folder / name, work / "new" / name)
    if _make_links(folder, names):
        sync(work)
        for name in names:
            (work / "links" / name).replace(folder / name)
        sync(folder)
        (work / "next").replace(work / "current")
    else:
        for name in names:
            if os.path.lexists(folder / name):
                (folder / name).replace(work / "old" / name)
        (work / "current").touch()
    sync(work)


def settle(folder: Path) -> None:
    """Finishes a switch that has turned, undoes one that has not, and removes its work folder."""
    if not (work := folder / WORK_FOLDER).is_dir() or work.is_symlink():
        return
    current = work / "current"
    side = work / (("new" if os.readlink(current) == "new" else "old") if current.is_symlink() else _moved_side(work))
    kept = set(files_in(side))
    names = sorted({*files_in(work / "old"), *files_in(work / "new")}, key=_is_entry)
    for name in names:
        path = folder / name
        is_link = path.is_symlink() and os.readlink(path) == _link_text(name)
        if name in kept and (is_link or not os.path.lexists(path)) and _is_inside(folder, name):
            (side / name).replace(path)
        elif is_link:
            path.unlink()
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # It goes only if no file is left in it.
            (folder / parent).rmdir()
    sync(folder)
    shutil.rmtree(work / "old", ignore_errors=True)  # First: without `current`, its files would come back.
    shutil.rmtree(work)


def sync(path: Path) -> None:
    """Writes a file, or a folder's list of names, through to the disk."""
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems can't.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    else:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _make_links(folder: Path, names: list[str]) -> bool:
    """Changes nothing outside the work folder."""
    work = folder / WORK_FOLDER
    if os.name == "nt":  # It can't rename over a link to a folder.
        return False
    try:
        os.symlink("old", work / "current")
        os.symlink("new", work / "next")
        for name in names:
            os.symlink(_link_text(name), work / "links" / name)
            if (folder / name).is_symlink():
                os.symlink((folder / name).resolve(), work / "old" / name)
            elif (folder / name).exists():
                os.link(folder / name, work / "old" / name)
    except OSError:
        for name in ["current", *(f"old/{name}" for name in names)]:
            (work / name).unlink(missing_ok=True)
        return False
    return True


def _check_places(folder: Path, names: list[str]) -> None:
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where a file must be saved: move it away.")
        if not _is_inside(folder, name):
            raise FileExistsError(f"{(folder / name).parent} is a link, so saving would change files elsewhere.")


def _is_inside(folder: Path, name: str) -> bool:
    return not any((folder / parent).is_symlink() for parent in Path(name).parents[:-1])


def _moved_side(work: Path) -> str:
    return "new" if (work / "current").exists() else "old"


def _link_text(name: str) -> str:
    return "../" * name.count("/") + f"{WORK_FOLDER}/current/{name}"


def _is_entry(name: str) -> bool:
    return name in ENTRY_FILES
