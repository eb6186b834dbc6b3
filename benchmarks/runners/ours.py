"""This package, loaded as its users load it."""

from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.runners.pretrained import PretrainedRunner
from optimum.intel.neural_compressor import INCModelForCausalLM


class OurRunner(PretrainedRunner):
    def __init__(self, folder: Path) -> None:
        super().__init__(INCModelForCausalLM.from_pretrained(folder))
        self.folder = folder

    def tensor_bytes(self) -> int:
        """Count on disk, as for the other quantized engines: the kernels' own layout shows in the peak memory."""
        return stored_bytes(self.folder)

    def version(self) -> str:
        return f"optimum-inc {version('optimum-inc')}"


def stored_bytes(folder: Path) -> int:
    """The tensors of a folder's safetensors, without their headers."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = 8 + int.from_bytes(file.read(8), "little")
        total += path.stat().st_size - header
    return total


def load(folder: Path, threads: int, context: int) -> OurRunner:
    torch.set_num_threads(threads)
    return OurRunner(folder)
