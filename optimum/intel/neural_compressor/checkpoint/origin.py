"""The model that a compressed one was made from: its name on the Hub, and its licence."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from .card import CARD_FILE, split_header
from .manifest import FACTS_FILE
from .weight_files import find_file

HUB_NAME = r"(?:\w[\w.-]*/)?\w[\w.-]*"
# Only values of these shapes are kept. They can't be markup, a path, or an address with a password.
SHAPES = {
    "base_model": HUB_NAME,
    "license": r"[\w.+-]+",
    "license_name": r"[\w.+-]+",
    "license_link": r"https://[\w./%+-]+",
}
IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/[0-9a-f]{40}(?:/|$)")


def find_origin(source: str) -> dict[str, str]:
    """What is known of `source`, a folder or a Hub name. One of our own passes on what it was made from."""
    is_local = os.path.isdir(source)
    if not (is_local or re.fullmatch(HUB_NAME, source)):
        return {}
    cached = IN_HUB_CACHE.search(Path(source).as_posix())
    found: dict[str, Any] = {"base_model": cached[1].replace("--", "/") if cached else None if is_local else source}
    # A model is worth saving whatever its card holds, and with no connection.
    with suppress(OSError, ValueError, TypeError, KeyError):
        if facts := find_file(source, FACTS_FILE):
            found |= json.loads(facts.read_bytes())["card"]["origin"]
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        if card := find_file(source, CARD_FILE):
            header = split_header(card.read_bytes().decode(errors="replace"))[0]
            found |= dict(next(yaml.safe_load_all(header), {})) | {"base_model": found["base_model"]}
    texts = {key: value for key, value in found.items() if key in SHAPES and isinstance(value, str)}
    return {key: texts[key] for key in SHAPES if re.fullmatch(SHAPES[key], texts.get(key, ""))}
