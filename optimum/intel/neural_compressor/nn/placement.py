"""Putting a quantized model on devices, as a `device_map` says."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory
from torch import nn

from ..kernels.devices import CPU, accelerators, find_device
from .layers import parameters_with_names, set_tied
from .tensor import MatrixTensor

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass
class Placement:
    places: dict[str, torch.device] | str  # By the names of modules, or a strategy.
    max_memory: dict[Any, Any] | None = None

    @classmethod
    def read(cls, device_map: Any, max_memory: dict[Any, Any] | None = None) -> "Placement | None":
        """None if all stays on the CPU. Raises ValueError for a device that is not there."""
        if isinstance(device_map, str) and device_map in STRATEGIES:
            return cls(device_map, max_memory) if accelerators() else None
        given = device_map if isinstance(device_map, dict) else {"": device_map}
        if "disk" in given.values():
            raise ValueError("device_map='disk' is not supported for a quantized model: put those modules on 'cpu'.")
        places = {name: find_device(device, "device_map") for name, device in given.items()}
        return cls(places) if set(places.values()) - {CPU} else None

    @property
    def first_gpu(self) -> torch.device:
        devices = accelerators() if isinstance(self.places, str) else self.places.values()
        return next(device for device in devices if device != CPU)

    def apply(self, model: Any) -> None:
        """Modules that are left on the CPU run there, on its kernels."""
        places = self._plan(model) if isinstance(self.places, str) else self.places
        if len(devices := set(places.values())) == 1:
            model.to(*devices)
            return
        tensors = [*parameters_with_names(model), *((each, [name]) for name, each in model.named_buffers())]
        targets = [(tensor, names, _device_of(names, places)) for tensor, names in tensors]
        for tensor, names, device in targets:
            moved = tensor.detach().to(device)
            moved = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
            set_tied(model, names, moved)
        named = {name: "cpu" if device == CPU else device for name, device in places.items()}
        with _sized_stand_ins(model):  # Accelerate would copy what it is shown, and take the CPU for a store.
            dispatch_model(model, named, "cpu", skip_keys=getattr(model, "_skip_keys_device_placement", None))

    def _plan(self, model: Any) -> dict[str, torch.device]:
        whole = list(getattr(model, "_no_split_modules", None) or ())
        with _sized_stand_ins(model):
            memory = self.max_memory
            if self.places != "sequential":
                memory = get_balanced_memory(model, memory, whole, low_zero=self.places == "balanced_low_0")
            planned = infer_auto_device_map(model, memory, whole)
        return {name: CPU if device == "disk" else find_device(device) for name, device in planned.items()}


def place(model: Any, placement: Placement | None) -> Any:
    if placement:
        placement.apply(model)
    return model


def _device_of(names: list[str], places: dict[str, torch.device]) -> torch.device:
    found = set()
    for name in names:
        if not (keys := [key for key in places if not key or f"{name}.".startswith(f"{key}.")]):
            raise ValueError(f"device_map gives no device for {name}.")
        found.add(places[max(keys, key=len)])
    if len(found) > 1:
        raise ValueError(f"device_map puts {' and '.join(names)} on different devices, but they are one tied weight.")
    return found.pop()


@contextmanager
def _sized_stand_ins(model: nn.Module) -> Iterator[None]:
    """Each packed weight is, for a while, a plain tensor that claims its true size and takes one byte."""
    packed = [(weight, names) for weight, names in parameters_with_names(model) if isinstance(weight, MatrixTensor)]
    try:
        for weight, names in packed:
            size = sum(matrix.nbytes for matrix in weight.matrices)  # type: ignore[attr-defined]
            stand_in = nn.Parameter(torch.empty((), dtype=torch.int8, device=weight.device).expand(size), False)
            set_tied(model, names, stand_in)
        yield
    finally:
        for weight, names in packed:
            set_tied(model, names, weight)
