"""A saved folder may be published, so it names other models only as the Hub does."""

import json
import os
from pathlib import Path
from typing import Any

from ..model_files import public_name
from .ownership import ADAPTER_CONFIG, PIPELINE_INDEX, read_object

NAME_KEYS = ("_name_or_path", "name_or_path", "teacher_model_name_or_path")


def without_local_paths(values: Any) -> Any:
    """`values` are those of a config, with the configs of its parts."""
    if not isinstance(values, dict):
        return values
    return {
        key: public_name(value) if key in NAME_KEYS and isinstance(value, str) else without_local_paths(value)
        for key, value in values.items()
        # Some tokenizers note where their files were read from.
        if not (str(key).endswith("_file") and isinstance(value, str) and os.path.isabs(value))
    }


def remove_local_paths(staged: Path) -> None:
    """From the configs that Transformers and diffusers wrote. An adapter's needs the path of its base."""
    for path in [*staged.rglob("*config.json"), staged / PIPELINE_INDEX]:
        if path.name != ADAPTER_CONFIG and (public := without_local_paths(values := read_object(path))) != values:
            path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
