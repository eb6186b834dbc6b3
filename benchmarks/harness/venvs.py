"""Runs programs, and keeps the peers' own environments: their pins conflict with ours."""

import shlex
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness.report import progress
from benchmarks.harness.worker import ROOT

OPTIMUM_CLI = Path(sysconfig.get_path("scripts"), "optimum-cli")
TORCH = f"torch=={version('torch')}"  # Left to choose, pip takes gigabytes of CUDA libraries.

# The modules that a finished install has, and what pip is given.
PEERS = {
    # A wheel, even one from pip's cache, may have been built for another CPU.
    "llama": ("llama_cpp", ["--no-cache-dir", "--no-binary", "llama-cpp-python", "llama-cpp-python"]),
    "openvino": ("openvino_genai, datasets", [TORCH, "optimum-intel[openvino]", "openvino-genai", "datasets"]),
    "auto-round": ("auto_round", [TORCH, "auto-round"]),
    "gptqmodel": ("gptqmodel", [TORCH, "gptqmodel"]),
}


def run(*command: object) -> None:
    """Shows the command's output only if it fails, since standard output is for the table."""
    words = list(map(str, command))
    result = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    if result.returncode != 0:
        raise RuntimeError(f"`{shlex.join(words)}` ended with status {result.returncode}:\n{result.stdout[-4000:]}")


def convert_in(python: Path, module: str, *arguments: object) -> None:
    """Calls `convert` of a module of `benchmarks.runners`, with the arguments as text."""
    run(
        python, "-c", f"import sys; from benchmarks.runners.{module} import convert; convert(*sys.argv[1:])", *arguments
    )


@cache
def python_of(peer: str | None, work_dir: Path) -> Path:
    """Ours, or that of a peer's venv, after making it or finishing an interrupted install."""
    if peer is None:
        return Path(sys.executable)
    python, (modules, requirements) = work_dir / "venvs" / peer / "bin" / "python", PEERS[peer]
    if not python.exists():
        run(sys.executable, "-m", "venv", python.parents[1])
    try:
        run(python, "-c", f"import {modules}")
    except RuntimeError:
        progress(f"Installing {peer} in {python.parents[1]}, which can take ten minutes")
        if TORCH in requirements:
            _install_torch(python)
        run(python, "-m", "pip", "install", *requirements)
        if peer == "openvino":  # PyPI's torchvision fails at import beside a CPU build of torch.
            run(python, "-m", "pip", "uninstall", "--yes", "torchvision")
    return python


def _install_torch(python: Path) -> None:
    try:
        run(python, "-m", "pip", "install", TORCH)
    except RuntimeError:  # PyPI has no builds with a local tag, such as +cpu.
        index = f"https://download.pytorch.org/whl/{TORCH.partition('+')[2] or 'cpu'}"
        run(python, "-m", "pip", "install", TORCH, "--index-url", index)
