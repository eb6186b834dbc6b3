"""The model that a compressed one was made from: its name on the Hub, and its licence."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from ..model_files import HUB_NAME, Source, public_name
from .card import CARD_FILE, split_header
from .manifest import FACTS_FILE

# Only values of these shapes are kept. They can't be markup, a path, or an address with a password.
SHAPES = {
    "base_model": HUB_NAME,
    "license": r"[\w.+-]+",
    "license_name": r"[\w.+-]+",
    "license_link": r"https://[\w./%+-]+",
}


def find_origin(source: Source) -> dict[str, str]:
    """One of our own folders passes on what it was made from."""
    found: dict[str, Any] = {"base_model": public_name(source.name)}
    # A model is worth saving whatever its card holds, and with no connection.
    with suppress(OSError, ValueError, TypeError, KeyError):
        if facts := source.find(FACTS_FILE):
            found |= json.loads(facts.read_bytes())["card"]["origin"]
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        if card := source.find(CARD_FILE):
            header = split_header(card.read_bytes().decode(errors="replace"))[0]
            found |= dict(next(yaml.safe_load_all(header), {})) | {"base_model": found["base_model"]}
    texts = {key: value for key, value in found.items() if key in SHAPES and isinstance(value, str)}
    return {key: texts[key] for key in SHAPES if re.fullmatch(SHAPES[key], texts.get(key, ""))}
