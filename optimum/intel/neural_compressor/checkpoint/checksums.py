"""Checksums of the weights. A safetensors file has its own in its header, so a tool that rewrites it drops that."""

import json
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

KEY, METADATA = "optimum_inc_xxh3", "__metadata__"
# The checksum of this file's tensors, and that of all shards' checksums. Until those are known, this keeps their room.
BLANK = {KEY: f"{0:016x}-{0:016x}"}
CHUNK_BYTES = 1 << 18  # It stays in the cache between reading and hashing.


def checksum_of(path: Path, start: int = 0) -> str:
    digest, chunk = xxhash.xxh3_64(), memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while size := file.readinto(chunk):
            digest.update(chunk[:size])
    return digest.hexdigest()


def add_checksums(shards: Sequence[Path]) -> None:
    """For the files of one model, while they are staged."""
    sums = [checksum_of(path, _read_header(path)[1]) for path in shards]
    of_all = xxhash.xxh3_64_hexdigest("".join(sums).encode())
    for path, own in zip(shards, sums, strict=True):
        header, start = _read_header(path)
        # Sorted, since safetensors writes metadata in a random order.
        metadata = dict(sorted((header.pop(METADATA, {}) | {KEY: f"{own}-{of_all}"}).items()))
        text = json.dumps({METADATA: metadata} | header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= start - 8:
            with path.open("rb+") as file:
                _write_header(file, text, start - 8)
            continue
        with path.open("rb") as old, (longer := path.with_suffix(".longer")).open("wb") as file:
            _write_header(file, text, len(text) + -len(text) % 8)
            old.seek(start)
            shutil.copyfileobj(old, file)
        longer.replace(path)


class Verification:
    """Reads the files in a thread of its own, while the model loads. Files without a checksum pass."""

    def __init__(self, shards: Iterable[str | Path]) -> None:
        pool = ThreadPoolExecutor(1)
        self.fault = pool.submit(_find_fault, [path for path in map(Path, shards) if path.suffix == ".safetensors"])
        pool.shutdown(wait=False)

    def finish(self) -> None:
        if fault := self.fault.result():
            raise ValueError(fault)


def _find_fault(shards: list[Path]) -> str | None:
    models: dict[str, Path] = {}
    for path in shards:
        try:
            header, start = _read_header(path)
            stored = header[METADATA][KEY]
        except (OSError, ValueError, LookupError, TypeError):  # It has none, or loading says what is wrong with it.
            continue
        if isinstance(stored, str):
            own, _, of_all = stored.partition("-")
            if checksum_of(path, start) != own:
                return f"{path.parent} is damaged: {path.name} does not match its checksum. Copy or download it again."
            models.setdefault(of_all, path)
    if len(models) > 1:
        first, second, *_ = models.values()
        return f"{first.parent} is damaged: {first.name} and {second.name} are shards of different models."
    return None


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """And where the tensors start."""
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
        return json.loads(file.read(size)), 8 + size


def _write_header(file: BinaryIO, text: bytes, size: int) -> None:
    file.write(size.to_bytes(8, "little") + text.ljust(size))
