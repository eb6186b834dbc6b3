"""Calibrating on a GPU that can't hold the model: a weight goes there for its turn, and no longer."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from ...kernels.backends import move
from ...kernels.devices import CPU
from ...kernels.matrix import FetchedMatrix, PackedMatrix
from ...weight import QuantizedWeight

Value = TypeVar("Value")


class DeviceOffload:
    """Between `home`, where the model is, and `device`, which computes."""

    def __init__(self, home: torch.device = CPU, device: torch.device | None = None) -> None:
        self.home, self.device = home, device or home
        self.kept: dict[Hashable, Any] | None = None

    @classmethod
    def for_model(cls, model: nn.Module, device: torch.device) -> "DeviceOffload":
        """Unless `device` is a GPU, the model's own computes."""
        homes = {CPU if parameter.is_meta else parameter.device for parameter in model.parameters()} or {CPU}
        if len(homes) > 1:
            raise ValueError(
                f"The model is spread over {' and '.join(sorted(map(str, homes)))}. Load it on the CPU, and give the "
                "config a device: its blocks then go there one at a time."
            )
        return cls(homes.pop(), None if device == CPU else device)

    @property
    def is_active(self) -> bool:
        return self.home != self.device

    def onload(self, key: Hashable, fetch: Callable[[], Value]) -> Value:
        if self.kept is None:
            return fetch()
        if key not in self.kept:
            self.kept[key] = fetch()
        return self.kept[key]

    def start_block(self) -> None:
        """Lets go of what was loaded for the last block. What is loaded from now on stays."""
        self.kept = {} if self.is_active else None

    def stop_keeping(self) -> None:
        self.kept = None


class CpuOffloadedMatrix(FetchedMatrix):
    """A finished weight that waits in the CPU's memory."""

    def __init__(self, waiting: PackedMatrix, offload: DeviceOffload) -> None:
        fetch = partial(offload.onload, waiting, partial(move, waiting, offload.device))
        super().__init__(fetch, waiting.outputs, waiting.inputs, offload.device)
        self.waiting = waiting

    def unpack(self) -> QuantizedWeight:
        return self.waiting.unpack()
