"""The float checkpoint that a benchmark starts from, and what is kept of it between runs."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness.report import progress

FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]


def find_checkpoint(model: str, work_dir: Path) -> tuple[Path, Path]:
    """Its folder, and one for its conversions, whose name changes when the config or weights do."""
    name = Path(model).resolve()
    source = name if name.is_dir() else Path(snapshot_download(model, allow_patterns=FILES, ignore_patterns=["*/*"]))
    files = [source / "config.json", *sorted(source.glob("*.safetensors"))]
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return source, work_dir / "models" / f"{name.name}-{digest(repr(stamps))}"


def cached(folder: Path, write: Callable[[Path], object], remake: bool = False) -> Path:
    """Has `write` fill `folder` unless it exists. The folder appears whole or not at all."""
    if remake and folder.exists():
        shutil.rmtree(folder)
    if not folder.exists():
        progress(f"Writing {folder}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
            (partial := Path(scratch, folder.name)).mkdir()
            write(partial)
            partial.rename(folder)
    return folder


def digest(content: bytes | str) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:8]
