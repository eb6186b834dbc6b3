"""The float checkpoint that a benchmark starts from."""

from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.conversion.cache import checkpoint_key
from benchmarks.divergence import split_windows


def find_checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    patterns = ["*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))


def cache_folder(work_dir: Path, model: str, source: Path) -> Path:
    return work_dir / "models" / f"{Path(model).resolve().name}-{checkpoint_key(source)}"


def read_windows(source: Path, text: Path) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    return split_windows(tokenizer(text.read_text("utf-8"), add_special_tokens=False, verbose=False).input_ids)
