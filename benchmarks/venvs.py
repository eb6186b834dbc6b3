"""The peers' own environments: their pins conflict with ours."""

import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from benchmarks.commands import run

logger = logging.getLogger(__name__)


def current(work_dir: Path) -> Path:
    return Path(sys.executable)


def llama(work_dir: Path) -> Path:
    def install(python: Path) -> None:
        # A wheel, even one from pip's cache, may have been built for another CPU.
        run(python, "-m", "pip", "install", "--no-cache-dir", "--no-binary", "llama-cpp-python", "llama-cpp-python")

    return _interpreter(work_dir / "venvs" / "llama", "llama_cpp", install)


def openvino(work_dir: Path) -> Path:
    def install(python: Path) -> None:
        torch = _install_torch(python)
        # Pinned again, or the newest torchvision brings its own torch.
        run(python, "-m", "pip", "install", torch, "optimum-intel[openvino]", "openvino-genai", "datasets")
        # PyPI's torchvision fails at import beside a CPU build of torch, and language models don't need it.
        run(python, "-m", "pip", "uninstall", "--yes", "torchvision")

    return _interpreter(work_dir / "venvs" / "openvino", "openvino_genai, datasets", install)


def auto_round(work_dir: Path) -> Path:
    def install(python: Path) -> None:
        run(python, "-m", "pip", "install", _install_torch(python), "auto-round")

    return _interpreter(work_dir / "venvs" / "auto-round", "auto_round", install)


def gptqmodel(work_dir: Path) -> Path:
    def install(python: Path) -> None:
        run(python, "-m", "pip", "install", _install_torch(python), "gptqmodel")

    return _interpreter(work_dir / "venvs" / "gptqmodel", "gptqmodel", install)


def _install_torch(python: Path) -> str:
    """Install our own build and return its pin. Left to choose, pip takes gigabytes of CUDA libraries."""
    pin = f"torch=={version('torch')}"
    try:
        run(python, "-m", "pip", "install", pin)
    except RuntimeError:
        # PyPI has no builds with a local tag, such as +cpu.
        index = f"https://download.pytorch.org/whl/{pin.partition('+')[2] or 'cpu'}"
        run(python, "-m", "pip", "install", pin, "--index-url", index)
    return pin


def _interpreter(venv: Path, module: str, install: Callable[[Path], None]) -> Path:
    """Return the venv's Python, after making the venv or finishing an interrupted install."""
    python = venv / "bin" / "python"
    if not python.exists():
        run(sys.executable, "-m", "venv", venv)
    try:
        run(python, "-c", f"import {module}")
    except RuntimeError:
        logger.info("Installing %s in %s, which can take ten minutes", module, venv)
        install(python)
    return python
