"""What a layer needs of its weight, however that is held."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from ..notices import say_once
from ..weight import QuantizedWeight, Rounding


class Matrix(ABC):
    outputs: int
    inputs: int

    @abstractmethod
    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """[..., inputs] to [..., outputs], in the type of `x`."""

    @abstractmethod
    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """An embedding lookup: float32 [..., inputs]."""

    @abstractmethod
    def dequantize(self) -> torch.Tensor:
        """float32 [outputs, inputs]"""

    def dequantize_for(self, operation: str) -> torch.Tensor:
        """The float values, for an operation that has no kernel."""
        say_once(f"{operation} has no kernel for a packed weight, and runs on a temporary float copy.")
        return self.dequantize()


class PackedMatrix(Matrix):
    """A quantized weight in one back end's layout. It never changes, so copies of a model share it."""

    nbytes: int

    def __init__(self, weight: QuantizedWeight, rounding: Rounding, is_table: bool) -> None:
        self.outputs, self.inputs, self.scheme = weight.outputs, weight.inputs, weight.scheme
        self.scale_dtype = weight.scales.dtype
        self.rounding, self.is_table = rounding, is_table

    @classmethod
    def obstacle(cls, weight: QuantizedWeight, is_table: bool) -> str | None:
        """Why this back end can't hold `weight`, if it can't."""
        return None

    @abstractmethod
    def unpack(self) -> QuantizedWeight: ...

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        check_ids(ids, self.outputs)
        return self.unpack().select(ids.reshape(-1)).dequantize().view(*ids.shape, self.inputs)

    def dequantize(self) -> torch.Tensor:
        return self.unpack().dequantize()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedMatrix":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.unpack(), self.rounding, self.is_table)


def check_ids(ids: torch.Tensor, count: int) -> None:
    if ids.dtype not in (torch.int64, torch.int32) or not ids.is_cpu:
        raise TypeError(f"Embedding ids must be int64 or int32 on the CPU, not {ids.dtype} on {ids.device}.")
    for extreme in map(int, ids.aminmax() if ids.numel() else ()):
        if not 0 <= extreme < count:
            raise IndexError(f"The id {extreme} is out of range for an embedding of {count} rows.")
