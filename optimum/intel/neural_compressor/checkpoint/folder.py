"""Putting a folder in place at once, and only over one of our own."""

import ctypes
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ..staging import check_room, scratch_in
from ..version import __version__
from .card import CARD_FILE
from .manifest import FACTS_FILE, FORMAT_VERSION

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def check_output(folder: str | os.PathLike[str], needed_bytes: int = 0, stale: Collection[str] = ()) -> Path:
    """Raises if saving there would fail, and leaves nothing behind. Returns the real path.

    `stale` names files there that we did not save, but may replace.
    """
    target = Path(folder).expanduser().resolve()
    if target.exists():
        if not target.is_dir():
            raise NotADirectoryError(f"The output {folder} is a file: give a folder.")
        if any(target.iterdir()) and _our_files(target) is None and not stale:
            raise FileExistsError(f"{folder} holds files that optimum-inc did not save: give a new or empty folder.")
        if os.path.ismount(target) or Path.cwd().is_relative_to(target):
            raise ValueError(
                f"{folder} is a mount point or the working folder, so it can't be replaced: give one inside it."
            )
    check_room(folder, target.parent, needed_bytes)
    return target


@contextmanager
def replacing(folder: str | os.PathLike[str], needed_bytes: int, stale: Collection[str] = ()) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` if all goes well. Files that the user added stay."""
    target = check_output(folder, needed_bytes, stale)
    with scratch_in(target.parent) as scratch:
        staged = Path(scratch, "new")
        staged.mkdir()
        yield staged
        flush(staged)
        if not check_output(folder, stale=stale).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(target)
            return
        replaced = {*(_our_files(target) or ()), *stale, *os.listdir(staged)}
        shutil.copytree(
            target,
            staged,
            symlinks=True,
            dirs_exist_ok=True,
            ignore=lambda at, _: replaced if Path(at) == target else (),
        )
        _swap(staged, target, Path(scratch, "old"))


def write_facts(folder: Path, **facts: Any) -> None:
    """Only the card comes later: it lists the files that saving there again may replace."""
    versions = {
        "format_version": FORMAT_VERSION,
        "optimum_inc_version": __version__,
        "torch_version": torch.__version__,
        "transformers_version": transformers.__version__,
    }
    files = sorted({*os.listdir(folder), FACTS_FILE} - {CARD_FILE})  # The user may write in the card.
    write_json(folder / FACTS_FILE, versions | facts | {"files": files})


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _our_files(folder: Path) -> list[str] | None:
    try:
        facts = json.loads((folder / FACTS_FILE).read_bytes())
        return list(facts["files"]) if "format_version" in facts else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _swap(staged: Path, target: Path, aside: Path) -> None:
    # Linux swaps two folders in one step, so that even a kill leaves one of them whole and in place.
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if exchange and exchange(AT_FDCWD, bytes(staged), AT_FDCWD, bytes(target), RENAME_EXCHANGE) == 0:
        return
    try:
        target.rename(aside)
        staged.rename(target)
    finally:
        if not target.exists():
            aside.rename(target)
