"""Describing tensors to the kernels, and calling them."""

import ctypes
from collections.abc import Sequence

import torch

from ..kernels import library
from . import structs
from .graph import require

FAULTY = 2  # As in csrc/export.h.


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """[batch, tokens, ...] as float32 [batch, tokens, width], without a copy where that can be."""
    rows = tensor if tensor.dim() == 3 else tensor.reshape(*tensor.shape[:2], -1)
    rows = rows.float()
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _steps(tensor: torch.Tensor, axes: int) -> list[int]:
    return [step * (size > 1) for size, step in zip(tensor.shape[:axes], tensor.stride(), strict=False)]


def external(rows: torch.Tensor) -> structs.External:
    """An axis of one repeats."""
    return structs.External(rows.data_ptr(), *rows.shape, *_steps(rows, 2))


def as_pair(tensor: torch.Tensor) -> torch.Tensor:
    pair = tensor if tensor.dtype == torch.bool else tensor.float()
    return pair if pair.stride(3) == 1 else pair.contiguous()


def pair(tensor: torch.Tensor, first_key: int) -> structs.Pair:
    return structs.Pair(tensor.data_ptr(), tensor.dtype != torch.bool, *tensor.shape, *_steps(tensor, 3), first_key)


class Call:
    """Whoever runs it keeps alive all that its blocks point to."""

    def __init__(
        self,
        blocks: Sequence[structs.Bound],
        sequences: Sequence[structs.Sequence],
        states: torch.Tensor | None,
        causal: bool,
    ) -> None:
        listed, self.blocks = structs.as_list(structs.Bound, blocks)
        ragged, self.sequences = structs.as_list(structs.Sequence, sequences)
        self.struct = structs.Call(listed, ragged, structs.External() if states is None else external(states), causal)
        self.address, self.kernels = ctypes.addressof(self.struct), library.load().c

    def check(self) -> None:
        fault = self.kernels.inc_find_fault(self.address)
        require(not fault, f"the kernels refuse its program: {fault and fault.decode()}")

    def run(self) -> None:
        if status := self.kernels.inc_run(self.address, torch.get_num_threads()):
            if status == FAULTY:
                raise ValueError(
                    f"The inputs don't fit the model: {self.kernels.inc_find_fault(self.address).decode()}."
                )
            library.check(status)


def whole_sequences(batch: int, tokens: int, past: int) -> list[structs.Sequence]:
    return [structs.Sequence(index, 0, tokens, index, past, 0, tokens) for index in range(batch)]
