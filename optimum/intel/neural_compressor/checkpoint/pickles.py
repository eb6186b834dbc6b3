"""Opening the `pytorch_model.bin` of optimum-intel 1.x without running anything that is in it."""

import pickle
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

RECIPE_KEY = "best_configure"
BROKEN_ARCHIVE = (zipfile.BadZipFile, EOFError, RuntimeError, UnicodeDecodeError, zlib.error)


class UnsupportedFile(ValueError):
    """The file may be sound, but the model must be made anew."""


@contextmanager
def blaming_files(name: str, action: str, cure: str = "") -> Iterator[None]:
    """Readers raise the cause alone. This says whose it is, and whether it is damage."""
    try:
        yield
    except UnsupportedFile as error:
        raise ValueError(f"{name} can't be {action}: {error}.{cure}") from error
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error


def mentions(path: Path, key: str) -> bool:
    """Whether the file may hold `key`, told from its bytes. TorchScript may hold anything."""
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return _is_torchscript(archive) or any(key.encode() in archive.read(name) for name in pickles)
    except BROKEN_ARCHIVE:
        return False


def read_state(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if _is_torchscript(archive):
                raise UnsupportedFile(f"{path.name} is TorchScript, which is a program")
            _check_entries(archive, path)
    except BROKEN_ARCHIVE as error:
        raise UnsupportedFile(f"{path.name} is cut short or damaged, or is no archive of torch.save") from error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Quantized tensors are deprecated, which is no news to their owner.
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UnsupportedFile(
            f"{path.name} holds objects other than tensors, and reading them could run code"
        ) from error
    except Exception as error:  # What a broken pickle raises depends on where it breaks.
        raise UnsupportedFile(f"torch can't read {path.name} ({' '.join(str(error).split())[:200]})") from error
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise UnsupportedFile(f"{path.name} is no state dict")
    size = path.stat().st_size
    for key, value in state.items():  # With a stride of zero, a tensor can have any size.
        if any(isinstance(leaf, torch.Tensor) and leaf.numel() > size for leaf in tree_leaves(value)):
            raise ValueError(f"{key} has more values than {path.name} has bytes")
    return state


def read_codes(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A quantized tensor as uint8 codes [rows, rest], with float32 scales and zero points [rows, 1]."""
    if tensor.dtype not in (torch.qint8, torch.quint8):
        raise UnsupportedFile(f"it has weights of type {tensor.dtype}")
    last = tensor.storage_offset() + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.dim() < 2 or not tensor.numel() or last >= tensor.untyped_storage().nbytes():
        raise ValueError(f"its bytes do not make a matrix of shape {list(tensor.shape)}")
    if tensor.qscheme() == torch.per_tensor_affine:
        scales, zeros = (torch.full((len(tensor),), value) for value in (tensor.q_scale(), tensor.q_zero_point()))
    else:
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        if tensor.q_per_channel_axis() != 0 or not scales.shape == zeros.shape == (len(tensor),):
            raise ValueError("it does not have one scale and one zero point for each row")
    scales, zeros, codes = scales.float()[:, None], zeros.float()[:, None], tensor.int_repr().flatten(1)
    if not (scales.isfinite() & (scales > 0) & zeros.isfinite()).all():
        raise ValueError("its scales must be above 0 and finite, and its zero points finite")
    return (
        (codes, scales, zeros) if tensor.dtype == torch.quint8 else (codes.view(torch.uint8) ^ 128, scales, zeros + 128)
    )


def _check_entries(archive: zipfile.ZipFile, path: Path) -> None:
    """torch maps the tensors' bytes as they lie, without unpacking them or reading their checksums."""
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise UnsupportedFile(f"{path.name} was compressed after torch.save wrote it")
    has_checksums = any(entry.CRC for entry in archive.infolist())  # They can be switched off.
    if has_checksums and (entry_name := archive.testzip()):
        raise ValueError(f"{entry_name} in {path.name} does not match its checksum")


def _is_torchscript(archive: zipfile.ZipFile) -> bool:
    return any(name.endswith("/constants.pkl") for name in archive.namelist())
