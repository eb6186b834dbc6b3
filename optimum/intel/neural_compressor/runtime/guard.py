"""Noticing, cheaply enough for every call, that modules are no longer those that a program was traced from.

The values inside a parameter or buffer need no watching, since programs read them where they lie.
"""

import itertools
import sys
from collections.abc import Iterable
from operator import is_
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..nn.tensor import MatrixTensor

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_STAND_INS = f"{__package__}.stand_ins"  # It imports this module.
_FRAMEWORK = {*PreTrainedModel.__mro__, GenerationMixin, GradientCheckpointingLayer, nn.ModuleList}


class Guard:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        self.tables: list[dict[Any, Any]] = []
        self.places: tuple[list[dict[Any, Any]], list[Any]] = [], []  # A table and a key for each value.
        self.tensors: list[torch.Tensor] = []
        self.wholes: list[Any] = []  # Compared with copies of themselves.
        seen: set[int] = set()
        for module in self.modules:
            self._watch(vars(module), vars(module).keys() - _BOOKKEEPING, seen)
        classes = {base for kind in set(map(type, self.modules)) for base in kind.__mro__} - _FRAMEWORK
        files = {sys.modules.get(kind.__module__) for kind in classes if ".modeling_" in kind.__module__}
        self.wholes += [vars(each) for each in (*classes, *files) if each]
        self.wholes += [AttentionInterface._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping]
        self.copies = [whole.copy() for whole in self.wholes]
        self.values, self.marks = list(map(dict.get, *self.places)), self._marks()

    def _watch(self, table: dict[Any, Any], keys: Iterable[Any], seen: set[int]) -> None:
        self.tables.append(table)
        for key in keys:
            self.places[0].append(table)
            self.places[1].append(key)
            if id(value := table[key]) in seen:
                continue
            seen.add(id(value))
            if type(value) is list:
                self.wholes.append(value)
            elif isinstance(value, MatrixTensor):
                self.places[0].append(vars(value))
                self.places[1].append("matrices")
            elif isinstance(value, torch.Tensor):
                self.tensors += [value] * (value.layout == torch.strided)
            elif type(value) is dict or isinstance(value, PreTrainedConfig):
                inner = value if type(value) is dict else vars(value)
                self._watch(inner, inner, seen)

    def _marks(self) -> list[Any]:
        return [*map(len, self.tables), *map(torch.Tensor.data_ptr, self.tensors), *map(type, self.modules)]

    def is_current(self) -> bool:
        if not all(map(is_, map(dict.get, *self.places), self.values)) or self._marks() != self.marks:
            return False
        try:
            return self.wholes == self.copies
        except (RuntimeError, ValueError):  # A tensor or an array has taken the place of another.
            return False


class Snapshot:
    """The attributes of modules, with the contents of the lists and dictionaries among them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.saved = [
            (owner, each, _contents(each))
            for owner in modules
            for each in (vars(owner), *map(vars(owner).get, vars(owner).keys() - _BOOKKEEPING))
            if isinstance(each, (list, dict))
        ]

    def restore(self) -> set[nn.Module]:
        """Gives the modules that had changed."""
        changed = set()
        for owner, each, old in self.saved:
            if len(new := _contents(each)) == len(old) and all(map(is_, new, old)):
                continue
            changed.add(owner)
            if isinstance(each, list):
                each[:] = old
            else:  # It is never empty meanwhile, since another thread may read it.
                each.update(zip(old[::2], old[1::2], strict=True))
                for key in each.keys() - old[::2]:
                    del each[key]
        return changed


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return list(container if isinstance(container, list) else itertools.chain.from_iterable(container.items()))


def is_patched(module: nn.Module) -> bool:
    """Whether its `forward` is neither that of its class nor our stand-in for that."""
    forward = vars(module).get("forward")
    if forward is None or type(forward).__module__ == _STAND_INS:
        return False
    return forward != type(module).forward.__get__(module)


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]


def hooks_in(tables: Iterable[dict[int, Any]]) -> set[str]:
    """For a hook that Transformers has left behind, the extra output that it collects. For any other, "hooks"."""
    found = set()
    for hook in (hook for table in filter(None, tables) for hook in table.values()):
        if getattr(hook, "__module__", "") == "transformers.utils.output_capturing":
            found.add(hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents)
        else:
            found.add("hooks")
    return found
