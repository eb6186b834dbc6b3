"""The checksum of csrc/ that a build puts into the library. setup.py runs this file, so it imports nothing of ours."""

import zlib
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[4] / "csrc"


def checksum() -> int | None:
    """None in an installed package, whose library came with it."""
    if not (FOLDER / "layout.h").exists():
        return None
    paths = sorted([*FOLDER.rglob("[!.]*.cpp"), *FOLDER.rglob("[!.]*.h")])
    return zlib.crc32(b"".join(path.read_bytes() for path in paths)) >> 1  # It fits a C int.
