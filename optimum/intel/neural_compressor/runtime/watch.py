"""Noticing, cheaply enough for every token, that a model is no longer the one that a plan was made from."""

from operator import is_
from typing import Any

import torch
from torch import nn

from ..nn.tensor import MatrixTensor

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


class Watch:
    def __init__(self, model: nn.Module, parameters: list[torch.Tensor]) -> None:
        """`parameters` are those that the plan points to."""
        places: list[tuple[dict[str, Any], str]] = []
        for module in model.modules():
            places += [(table, name) for table in (module._modules, module._parameters) for name in table]
            places.append((vars(module), "forward"))
        places += [(vars(weight), "matrices") for weight in model.parameters() if isinstance(weight, MatrixTensor)]
        self.tables, self.names = zip(*places, strict=True)
        self.values = list(map(dict.get, self.tables, self.names))
        self.lists = [module._modules for module in model.modules() if isinstance(module, nn.ModuleList)]
        self.parameters = parameters
        self.marks = self._marks()

    def _marks(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self.parameters), *map(len, self.lists)]

    def is_current(self) -> bool:
        return all(map(is_, map(dict.get, self.tables, self.names), self.values)) and self._marks() == self.marks


def hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    """Hooks on the model itself run on either path."""
    inner = [module for module in model.modules() if module is not model]
    return [*GLOBAL_HOOKS, *(table for module in inner for table in (module._forward_hooks, module._forward_pre_hooks))]


def has_hooks(tables: list[dict[int, Any]]) -> bool:
    # Transformers leaves hooks of its own behind once hidden states were asked for. They do nothing otherwise.
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
