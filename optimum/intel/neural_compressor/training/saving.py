"""The trainer's final model, which may be float or quantized."""

import os
from pathlib import Path
from typing import Any

from ..checkpoint.checksums import add_checksums
from ..checkpoint.companions import copy_companions
from ..checkpoint.folder import replacing
from ..data.tokenizer import save_tokenizer
from ..integrations.saving import card_notes, is_quantized_by_us, write_model
from ..model_files import Source
from ..nn.layers import memory_footprint


def check_not_input(folder: str | os.PathLike[str], **inputs: Any) -> None:
    """`inputs` are models, by what they are to the run."""
    for role, model in inputs.items():
        if Source.of(model).folder == Path(folder).expanduser().resolve():
            raise ValueError(f"{folder} is where the {role} was loaded from, which would be lost: give another folder.")


def save_final(model: Any, processor: Any, parts: dict[str, dict[str, Any]], folder: str | os.PathLike[str]) -> None:
    """It replaces any model in `folder`. Checkpoints and logs stay. `parts` go into inc_config.json."""
    with replacing(folder, memory_footprint(model), any_model=True) as draft:
        if processor is not None:
            save_tokenizer(processor, draft.folder)
        if is_quantized_by_us(model):
            write_model(model, draft)
            draft.copies.discard("generation_config.json")  # Trainer puts that of a checkpoint there when it pushes.
        else:
            model.save_pretrained(draft.folder)
            add_checksums(sorted(draft.folder.glob("*.safetensors")))
            with draft.copying():
                copy_companions(Source.of(model), draft.folder)
            draft.facts = {"card": card_notes(model)}
        draft.facts |= {name: (draft.facts.get(name) or {}) | part for name, part in parts.items()}
