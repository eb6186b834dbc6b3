"""Putting checkpoints and the final model in place, so that a kill never leaves one that is half written."""

import os
import shutil
from pathlib import Path
from typing import Any

from ..checkpoint.card import read_facts, write_card
from ..checkpoint.folder import flush, write_facts
from ..checkpoint.manifest import FACTS_FILE
from ..saving import card_notes
from ..staging import scratch_in

# What an earlier model may have left that would be loaded in place of the new weights.
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.*")


def place_checkpoint(staged: Path, target: Path) -> None:
    """The folder around `staged` is removed."""
    flush(staged)
    if target.exists():
        target.rename(staged.with_name("replaced"))
    staged.rename(target)
    shutil.rmtree(staged.parent)


def save_final(model: Any, processor: Any, parts: dict[str, dict[str, Any]], folder: str | os.PathLike[str]) -> None:
    """`folder` may hold checkpoints and logs, which stay. `parts` go into inc_config.json."""
    target = Path(folder).expanduser()
    if target.is_file():
        raise NotADirectoryError(f"The output {folder} is a file: give a folder.")
    target.mkdir(parents=True, exist_ok=True)
    with scratch_in(target) as scratch:
        staged = Path(scratch, "new")
        model.save_pretrained(staged)
        if processor is not None:
            processor.save_pretrained(staged)
        _write_facts(staged, model, parts)
        write_card(staged, target)
        for path in staged.glob("*.safetensors"):
            shutil.copymode(staged / FACTS_FILE, path)  # safetensors leaves it private.
        flush(staged)
        # Nothing loads without config.json, so a mix of two models is never taken for one.
        for path in [target / "config.json", *(path for pattern in WEIGHT_FILES for path in target.glob(pattern))]:
            path.unlink(missing_ok=True)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            if path.is_dir():
                shutil.rmtree(target / path.name, ignore_errors=True)
            path.replace(target / path.name)


def _write_facts(folder: Path, model: Any, parts: dict[str, dict[str, Any]]) -> None:
    facts = read_facts(folder) or {"card": card_notes(model, model.name_or_path)}  # A float model writes none.
    write_facts(folder, **facts | {name: (facts.get(name) or {}) | part for name, part in parts.items()})
