"""Keeps converted models between runs."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)


def cached(folder: Path, write: Callable[[Path], None], remake: bool = False) -> Path:
    """Have `write` fill `folder` unless it exists. The folder appears whole or not at all."""
    if remake and folder.exists():
        shutil.rmtree(folder)
    if not folder.exists():
        logger.info("Writing %s", folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
            partial = Path(scratch, folder.name)
            partial.mkdir()
            write(partial)
            partial.rename(folder)
    return folder


def checkpoint_key(folder: Path) -> str:
    """Change when the config or weights do, without reading gigabytes."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return digest(repr(stamps).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]
