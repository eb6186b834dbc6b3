"""Hidden states that wait on disk, so that memory does not grow with the calibration text."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch

# Smaller tensors are not worth a file.
SMALLEST_BYTES = 1 << 16


class HiddenStateOffload:
    """The tensors of one batch. They stay usable throughout, as maps of their files."""

    _numbers = itertools.count()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: list[tuple[torch.Tensor, Path]] = []

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        """Takes the place of the tensors given before. Those that the model still holds keep their maps."""
        self.evict()
        large = (tensor for tensor in tensors if tensor.nbytes >= SMALLEST_BYTES)
        wanted = {id(tensor): tensor for tensor in large if tensor.is_cpu and tensor.is_contiguous()}
        earlier, self.files = self.files, []
        for tensor, path in earlier:
            if wanted.pop(id(tensor), None) is None:
                path.unlink()
            else:
                self.files.append((tensor, path))
        for tensor in wanted.values():
            path = self.folder / f"states-{next(self._numbers)}"
            try:  # Written first and mapped after: through a map, a full disk would kill the process.
                path.write_bytes(tensor.view(-1).view(torch.uint8).numpy().data)
            except OSError as error:
                raise OSError(
                    f"Hidden states can't be written in {self.folder.parent} ({error.strerror}): "
                    "make room, and run the same again."
                ) from error
            self.files.append((tensor, path))
        self.evict()

    def evict(self) -> None:
        """A fresh map holds no memory until it is read."""
        for tensor, path in self.files:
            mapped = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype)
            tensor.data = mapped.view(tensor.shape)
