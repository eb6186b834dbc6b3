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
        # Left to choose torch itself, pip takes gigabytes of CUDA libraries.
        torch = version("torch")
        try:
            run(python, "-m", "pip", "install", f"torch=={torch}")
        except RuntimeError:
            # PyPI has no builds with a local tag, such as +cpu.
            index = f"https://download.pytorch.org/whl/{torch.partition('+')[2] or 'cpu'}"
            run(python, "-m", "pip", "install", f"torch=={torch}", "--index-url", index)
        # Pinned again, or the newest torchvision brings its own torch.
        run(python, "-m", "pip", "install", f"torch=={torch}", "optimum-intel[openvino]", "openvino-genai")
        # PyPI's torchvision fails at import beside a CPU build of torch, and language models don't need it.
        run(python, "-m", "pip", "uninstall", "--yes", "torchvision")

    return _interpreter(work_dir / "venvs" / "openvino", "openvino_genai", install)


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
