"""Saving a model's folder: its files take their places at once, and the user's own stay as they are."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from ..atomic import files_in, put_in_place, staged_folder
from ..version import __version__
from .card import CARD_FILE, read_card, render_card
from .checksums import checksum_of
from .local_paths import remove_local_paths, without_local_paths
from .manifest import FACTS_FILE, FORMAT_VERSION
from .ownership import ADAPTER_CONFIG, check_output, refuse_adapter, superseded_in
from .users_files import TOKENIZER_KEY, Output


@dataclass
class Draft:
    """A folder that is being written."""

    folder: Path
    facts: dict[str, Any] = field(default_factory=dict)  # For inc_config.json.
    copies: set[str] = field(default_factory=set)

    @contextmanager
    def copying(self) -> Iterator[None]:
        """The files that are added meanwhile give way to those that the user has saved in the output."""
        before = files_in(self.folder)
        yield
        self.copies |= set(files_in(self.folder)).difference(before)


@contextmanager
def replacing(folder: str | os.PathLike[str], needed_bytes: int, any_model: bool = False) -> Iterator[Draft]:
    """If all goes well, the draft gains its inc_config.json and card, and replaces the model in `folder`."""
    target = check_output(folder, needed_bytes, any_model)
    with staged_folder(target) as staged:
        yield (draft := Draft(staged))
        check_output(folder, any_model=any_model)  # Another process may have saved there meanwhile.
        refuse_adapter(folder, (target / ADAPTER_CONFIG).exists() and not (staged / ADAPTER_CONFIG).exists())
        remove_local_paths(staged)
        output = Output(target, staged, draft.copies)
        users = output.give_way()
        _write_facts(draft, output, users)
        name = Path(os.path.abspath(os.path.expanduser(folder))).name
        (staged / CARD_FILE).write_bytes(render_card(staged, name, read_card(target)))
        stale = output.replaceable() - users - {*files_in(staged)}
        put_in_place(staged, target, stale | superseded_in(target, staged))


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def share_weights(folder: Path, like: Path) -> None:
    """safetensors leaves its files private."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # Not every file system has modes.
            shutil.copymode(like, path)


def _write_facts(draft: Draft, output: Output, users: set[str]) -> None:
    versions = {
        "format_version": FORMAT_VERSION,
        "optimum_inc_version": __version__,
        "torch_version": torch.__version__,
        "transformers_version": transformers.__version__,
    }
    folder = draft.folder
    names = set(files_in(folder)) - {FACTS_FILE, CARD_FILE}  # The user may write in the card.
    # These tell a later save which files the user has changed. Weights have their own, and are always replaced.
    sums = {name: "" if _is_weights(name, draft) else checksum_of(folder / name) for name in names}
    sums |= {name: output.earlier_sums[name] for name in users & output.earlier_sums.keys()}
    listing = {
        "files": sorted({FACTS_FILE, *(name.partition("/")[0] for name in sums)}),
        "checksums": dict(sorted(sums.items())),
        "users_files": sorted(users),
        TOKENIZER_KEY: output.tokenizer_checksum,
    }
    listing = {key: value for key, value in listing.items() if value}
    write_json(folder / FACTS_FILE, versions | without_local_paths(draft.facts) | listing)
    share_weights(folder, like=folder / FACTS_FILE)


def _is_weights(name: str, draft: Draft) -> bool:
    return name.endswith(".safetensors") and name not in draft.copies
