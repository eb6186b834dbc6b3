"""Finding a model's tokenizer, and holding text to what the model can read."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from ..model_files import Source, find_file, may_have_files, read_json

TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")


def find_tokenizer(source: str | os.PathLike[str], trust_remote_code: bool = False, **hub_options: Any) -> Any:
    """The tokenizer at a folder or Hub name, or None. Given no files, `AutoTokenizer` would make up an empty one."""
    if not (may_have_files(source) and any(find_file(source, name, **hub_options) for name in TOKENIZER_FILES)):
        return None
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code, **hub_options)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise ValueError(f"The tokenizer of {source} can't be loaded: {error}") from error


def tokenizer_beside(model: Any, **hub_options: Any) -> Any:
    """The one that lay where the model was loaded from, or None."""
    source = Source.of(model)
    return find_tokenizer(source.name, **source.options | hub_options)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Or a processor that holds one."""
    tokenizer.save_pretrained(folder)
    settings = read_json(path := folder / "tokenizer_config.json")
    # Transformers writes this for a class without "Tokenizer" in its name, and then reads only a pair.
    if isinstance(classes := settings.get("auto_map"), dict) and isinstance(classes.get("AutoTokenizer"), str):
        classes["AutoTokenizer"] = [classes["AutoTokenizer"], None]
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def require_tokenizer(source: str | os.PathLike[str], **hub_options: Any) -> Any:
    tokenizer = find_tokenizer(source, **hub_options)
    if tokenizer is None:
        raise ValueError(f"{source} has no tokenizer files.")
    return tokenizer


def well_formed(text: str) -> str:
    """JSON can spell half of a surrogate pair, on which tokenizers fail."""
    return text.encode(errors="replace").decode()


def context_length(model: Any) -> int | None:
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def within_context(length: int, *models: Any) -> int:
    return min(length, *(context_length(model) or length for model in models))


def check_vocabulary(windows: list[torch.Tensor], model: Any) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    for extreme in map(int, torch.cat(windows).aminmax()):
        if not 0 <= extreme < vocabulary:
            raise ValueError(
                f"The text has token id {extreme}, but the model has {vocabulary} tokens: is it the right tokenizer?"
            )
