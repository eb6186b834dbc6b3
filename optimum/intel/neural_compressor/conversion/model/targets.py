"""The weights that could be quantized, found by structure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...kernels.backends import deferred_packing, move, pack
from ...kernels.devices import CPU
from ...kernels.library import SPAN
from ...kernels.matrix import Matrix, PackedMatrix, as_matrix
from ...nn.layers import Holder, find_holder, install, parameters_with_names
from ...nn.observed import ObservedMatrix
from ...nn.tensor import MatrixTensor
from ...weight import QuantizedWeight, Rounding
from ..offload.device import CpuOffloadedMatrix, DeviceOffload

# A narrower table, such as one of attention biases, would spend more on scales than it saves.
NARROWEST_TABLE = 32
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)


@dataclass(eq=False)
class Target:
    """One weight, with all the places where it is used."""

    names: list[str]
    holders: list[Holder]
    weight: nn.Parameter
    transposed: bool
    is_table: bool
    is_head: bool
    why_float: str | None
    offload: DeviceOffload
    # What the probe saw a language model's head being given, if that is too extreme for plain 8-bit rounding.
    outlying_inputs: torch.Tensor | None = None
    # The first of the layers that are given the very same tensor as this one, if it is not the first itself.
    leader: "Target | None" = None
    observed: list[ObservedMatrix] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0].removesuffix(".weight")

    @property
    def window(self) -> tuple[int, ...]:
        """Empty, unless it is a convolution."""
        return tuple(self.weight.shape[2:]) if isinstance(self.holders[0][0], CONVOLUTIONS) else ()

    @property
    def stacked(self) -> bool:
        return self.weight.dim() == 3 and not self.window

    @property
    def inputs(self) -> int:
        return self.weight.shape[1:].numel() if self.window else self.weight.shape[-2 if self.transposed else -1]

    @property
    def outputs(self) -> int:
        return len(self.weight) if self.window else self.weight.shape[-1 if self.transposed else -2]

    @property
    def is_embedding(self) -> bool:
        return self.is_table or self.is_head

    @property
    def device(self) -> torch.device:
        """Where it is computed with."""
        return self.offload.device

    def why_no_kernel(self) -> str | None:
        """By what it has seen while it was observed."""
        operation = next((matrix.other_use for matrix in self.observed if matrix.other_use), None)
        return operation and f"the model's code reads it with {operation}"

    def floats(self) -> list[torch.Tensor]:
        """[outputs, inputs], one for each expert, with the scales that have been folded in. It must be observed."""
        return [matrix.floats() for matrix in self.observed]

    def observe(self) -> list[ObservedMatrix]:
        """Makes the model compute with the float values, through matrices that report what they are given."""
        experts = range(len(self.weight)) if self.stacked else [...]
        readers = [partial(self.offload.onload, (self, index), partial(self._read, index)) for index in experts]
        self.observed = [ObservedMatrix(read, self.outputs, self.inputs, self.device) for read in readers]
        self.hold(self.observed, torch.float32)
        return self.observed

    def _read(self, expert: Any) -> torch.Tensor:
        values = values_of(self.weight)[expert].to(self.device)
        return as_matrix(values) if self.window else values.T if self.transposed else values

    def pack(self, weight: QuantizedWeight, rounding: Rounding) -> Matrix:
        return self._pack(weight.to(self.device), rounding)

    def pack_offloaded(self, weight: QuantizedWeight, rounding: Rounding) -> Matrix:
        """As `pack`, but it takes a GPU's memory only while it is in use."""
        if not self.offload.is_active:
            return self.pack(weight, rounding)
        with deferred_packing():
            return CpuOffloadedMatrix(self._pack(weight.to("cpu"), rounding), self.offload)

    def _pack(self, weight: QuantizedWeight, rounding: Rounding) -> PackedMatrix:
        if rounding and self.outlying_inputs is not None:
            rounding = Rounding.TWICE
        return pack(weight, rounding=rounding, is_table=self.is_table, convolves=bool(self.window))

    def settle(self, matrices: Sequence[Matrix]) -> None:
        """Holds them for good, where the model is."""
        packed = (matrix.waiting if isinstance(matrix, CpuOffloadedMatrix) else matrix for matrix in matrices)
        self.hold([move(matrix, self.offload.home) for matrix in packed], self.weight.dtype)

    def hold(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> None:
        install(MatrixTensor(matrices, dtype, self.transposed, self.stacked, self.window), self.holders)

    def release(self, dtype: torch.dtype, device: torch.device | None = None) -> None:
        """Puts an ordinary float parameter back."""
        install(values_of(self.weight).to(device or self.device, dtype, copy=self.weight.is_meta), self.holders)


def values_of(parameter: Any) -> torch.Tensor:
    """Also of one that offload/disk.py left in its file."""
    return parameter.read() if hasattr(parameter, "read") else parameter.detach()


def find_targets(model: nn.Module, convolutions: bool = False, offload: DeviceOffload | None = None) -> list[Target]:
    routers = _routers(model)
    head = getattr(model, "get_output_embeddings", lambda: None)()
    targets = []
    for weight, names in parameters_with_names(model):
        holders = [find_holder(model, name) for name in names]
        if not (weight.numel() and weight.is_floating_point()):
            continue
        filters = convolutions and all(
            isinstance(module, CONVOLUTIONS) and name == "weight" for module, name in holders
        )
        if not (filters or all(_is_layer_weight(*holder) or _is_fused_experts(*holder) for holder in holders)):
            continue
        modules = [module for module, _ in holders]
        is_table = any(isinstance(module, nn.Embedding) for module in modules)
        why_float = _convolution_obstacle(modules[0]) if filters else None
        if routers.intersection(modules):
            why_float = "it routes tokens to experts"
        elif is_table and weight.shape[1] < NARROWEST_TABLE:
            why_float = f"it is a table of fewer than {NARROWEST_TABLE} columns"
        transposed = isinstance(modules[0], Conv1D) or bool(getattr(modules[0], "is_transposed", False))
        own = offload or DeviceOffload(CPU if weight.is_meta else weight.device)
        targets.append(Target(names, holders, weight, transposed, is_table, head in modules, why_float, own))
    return targets


def _convolution_obstacle(module: Any) -> str | None:
    if module.groups != 1:
        return "it is a grouped convolution"
    if module.in_channels % SPAN or module.out_channels < SPAN:
        return f"int8 pays only in convolutions from a multiple of {SPAN} channels to at least {SPAN}"
    return "its padding is given by name" if isinstance(module.padding, str) else None


def _is_layer_weight(module: nn.Module, name: str) -> bool:
    return isinstance(module, nn.Linear | Conv1D | nn.Embedding) and name == "weight" and module.weight.dim() == 2


def _is_fused_experts(module: nn.Module, name: str) -> bool:
    shape = getattr(module, name).shape
    return len(shape) == 3 and shape[0] == getattr(module, "num_experts", None) and min(shape[1:]) > 1


def _expert_count(name: str, module: nn.Module) -> int | None:
    for parameter_name, parameter in module.named_parameters(recurse=False):
        if _is_fused_experts(module, parameter_name):
            return len(parameter)
    return len(module) if isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name else None


def _routers(model: nn.Module) -> set[nn.Module]:
    """Layers beside a set of experts that have one output for each. A small error there picks another expert."""
    routers: set[nn.Module] = set()
    for parent in model.modules():
        counts = {child: _expert_count(name, child) for name, child in parent.named_children()}
        if any(counts.values()):
            beside = (module for child, count in counts.items() if not count for module in child.modules())
            routers.update(m for m in beside if isinstance(m, nn.Linear) and m.out_features in counts.values())
    return routers
