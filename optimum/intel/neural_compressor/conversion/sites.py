"""The weights that could be quantized, found by structure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..kernels.backends import pack
from ..kernels.matrix import Matrix, check_ids
from ..nn.layers import Holder, find_holder, install, parameters_with_names
from ..nn.tensor import MatrixTensor
from ..weight import QuantizedWeight, Rounding

# A narrower table, such as one of attention biases, would spend more on scales than it saves.
NARROWEST_TABLE = 32


@dataclass(eq=False)
class Site:
    """One weight, with all the places where it is used."""

    names: list[str]
    holders: list[Holder]
    weight: nn.Parameter
    transposed: bool
    is_table: bool
    is_head: bool
    why_float: str | None
    # What the probe saw a language model's head being given, if that is too extreme for plain 8-bit rounding.
    outlying_inputs: torch.Tensor | None = None

    @property
    def name(self) -> str:
        return self.names[0].removesuffix(".weight")

    @property
    def stacked(self) -> bool:
        return self.weight.dim() == 3

    @property
    def inputs(self) -> int:
        return self.weight.shape[-2 if self.transposed else -1]

    def floats(self) -> list[torch.Tensor]:
        """[outputs, inputs], one for each expert."""
        values = self.weight.detach().mT if self.transposed else self.weight.detach()
        return list(values) if self.stacked else [values]

    def pack(self, weight: QuantizedWeight, rounding: Rounding) -> Matrix:
        if rounding and self.outlying_inputs is not None:
            rounding = Rounding.TWICE
        return pack(weight, rounding=rounding, is_table=self.is_table)

    def hold(self, matrices: Sequence[Matrix], dtype: torch.dtype) -> None:
        install(MatrixTensor(matrices, dtype, self.transposed, self.stacked), self.holders)

    def release(self, dtype: torch.dtype) -> None:
        """Puts an ordinary float parameter back."""
        install(self.weight.detach().to(dtype), self.holders)


class WatchedMatrix(Matrix):
    """Float values that notice how they are used. They are widened to float32 only while in use."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        self.outputs, self.inputs = values.shape
        self.on_input: Callable[[WatchedMatrix, torch.Tensor], None] | None = None
        self.other_use: str | None = None

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.on_input:
            self.on_input(self, x)
        return F.linear(x, self.values.to(x.dtype), bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        check_ids(ids, self.outputs)
        return self.values[ids].float()

    def dequantize(self) -> torch.Tensor:
        return self.values.float()

    def dequantize_for(self, operation: str) -> torch.Tensor:
        self.other_use = operation
        return self.dequantize()


def find_sites(model: nn.Module) -> list[Site]:
    routers = _routers(model)
    head = model.get_output_embeddings()  # type: ignore[operator]
    sites = []
    for weight, names in parameters_with_names(model):
        holders = [find_holder(model, name) for name in names]
        if not (weight.numel() and weight.is_floating_point()):
            continue
        if not all(_is_layer_weight(*holder) or _is_fused_experts(*holder) for holder in holders):
            continue
        modules = [module for module, _ in holders]
        is_table = any(isinstance(module, nn.Embedding) for module in modules)
        why_float = None
        if routers.intersection(modules):
            why_float = "it routes tokens to experts"
        elif is_table and weight.shape[1] < NARROWEST_TABLE:
            why_float = f"it is a table of fewer than {NARROWEST_TABLE} columns"
        transposed = isinstance(modules[0], Conv1D) or bool(getattr(modules[0], "is_transposed", False))
        sites.append(Site(names, holders, weight, transposed, is_table, head in modules, why_float))
    return sites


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
