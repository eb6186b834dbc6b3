"""Runs installers and converters."""

import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent  # From here any interpreter finds `benchmarks`.


def run(*command: str | Path) -> None:
    """Show the command's output only if it fails, since standard output is for the table."""
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if result.returncode != 0:
        line = shlex.join(map(str, command))
        raise RuntimeError(f"`{line}` ended with status {result.returncode}:\n{result.stdout[-4000:]}")
