"""Memory for packed weights, on huge pages where the system gives them: decoding walks all of it for each token."""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable

import torch

# Weights share mappings, since most are smaller than a few huge pages. One goes when its last weight does.
MAPPING_BYTES = 64 << 20
ALIGNMENT = 128

_lock = threading.Lock()
_open_mapping: Callable[[], mmap.mmap | None] = lambda: None  # noqa: E731
_used = 0


def allocate(size: int) -> torch.Tensor:
    """uint8 [size]"""
    global _open_mapping, _used
    if size > MAPPING_BYTES // 4:
        return torch.frombuffer(_map(size), dtype=torch.uint8)
    with _lock:
        mapping = _open_mapping()
        if mapping is None or _used + size > MAPPING_BYTES:
            mapping = _map(MAPPING_BYTES)
            _open_mapping, _used = weakref.ref(mapping), 0
        offset, _used = _used, _used + size + -size % ALIGNMENT
    return torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=offset)


def lend(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, for a graph to hold.

    Sending that graph to another process moves its tensors, and would free what the kernels point to.
    """
    return torch.from_dlpack(tensor)


def _map(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the advice, and it may be switched off.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
