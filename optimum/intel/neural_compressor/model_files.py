"""The files of a model, in a folder or on the Hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub.utils import validate_repo_id
from transformers.utils import cached_file


def may_have_files(source: str | os.PathLike[str]) -> bool:
    """Not so if the model was made in memory, or its folder is gone."""
    if os.path.isdir(source):
        return True
    try:
        validate_repo_id(os.fspath(source))
    except ValueError:
        return False
    return True


def download_options(hub_options: dict[str, Any]) -> dict[str, Any]:
    """For a function that fetches files, and runs no code."""
    return {name: value for name, value in hub_options.items() if name != "trust_remote_code"}


def find_file(source: str | os.PathLike[str], file_name: str, **hub_options: Any) -> Path | None:
    """A file of a folder or of a Hub model, if it has one of that name."""
    # Whoever loads the file does what these two ask.
    options = {
        name: value for name, value in hub_options.items() if name not in ("trust_remote_code", "force_download")
    }
    path = cached_file(
        source,
        file_name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **options,
    )
    return Path(path) if path else None
