"""A folder that holds an adapter, and names its base model."""

import json
import os
from importlib.util import find_spec
from typing import Any

from ..checkpoint.weight_files import find_file

ADAPTER_CONFIG = "adapter_config.json"


def find_base(name: str, hub_options: dict[str, Any]) -> str | None:
    """None if `name` is no adapter, or has its model beside it."""
    if not (path := _adapter_config(name, hub_options)):
        return None
    if not find_spec("peft"):
        raise ImportError(f"{name} is an adapter, and loading it needs peft: run `pip install peft`.")
    try:
        base = json.loads(path.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not (base and isinstance(base, str)) or _adapter_config(base, {}):
        raise ValueError(
            f"The {ADAPTER_CONFIG} of {name} names no base model: load that, then use PeftModel.from_pretrained."
        )
    return base


def add_saved_adapter(model: Any, name: str, hub_options: dict[str, Any]) -> Any:
    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}
    found = model.load_adapter(name, adapter_kwargs=options)
    if missing := sorted(getattr(found, "missing_keys", ())):  # Transformers only warns, and makes them up.
        raise ValueError(f"{name} lacks {missing[0]}: it is damaged, or an adapter of another model.")
    return model


def _adapter_config(name: str, hub_options: dict[str, Any]) -> Any:
    if os.path.exists(os.path.join(name, hub_options.get("subfolder", ""), "config.json")):
        return None
    try:
        return find_file(name, ADAPTER_CONFIG, **hub_options)
    except (OSError, ValueError):  # Loading it as a model says what is wrong.
        return None
