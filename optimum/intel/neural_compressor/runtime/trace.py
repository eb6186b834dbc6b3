"""One run of the model's own code, with a record of what each module was given and gave back."""

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..text.tokenizer import context_length

TOKENS = 6


class Unsupported(Exception):
    """Why the native path can't run a model."""


@dataclass
class Call:
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> torch.Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]


class Trace:
    def __init__(self, model: Any) -> None:
        parameters = inspect.signature(type(model).forward).parameters
        if not {"input_ids", "attention_mask", "position_ids", "use_cache"} <= set(parameters):
            raise Unsupported("it does not take token positions")
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self.ids = torch.randint(vocabulary, (1, TOKENS), generator=torch.Generator().manual_seed(0))
        # Near and far, so that whatever depends on distance or position shows.
        far = max(TOKENS, context_length(model) or 0) - 1
        self.positions = torch.tensor([[*range(TOKENS - 2), far - 1, far]])
        self.calls: list[Call] = []  # In the order in which they end.

        thread = threading.get_ident()

        def record(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if threading.get_ident() == thread:
                self.calls.append(Call(module, args, kwargs, output))

        hooks = [module.register_forward_hook(record, with_kwargs=True) for module in model.modules()]
        inputs = {"input_ids": self.ids, "attention_mask": torch.ones_like(self.ids), "position_ids": self.positions}
        try:
            with _RefuseClamps():
                self.output = type(model).forward(model, **inputs, use_cache=False, return_dict=True)
        finally:
            for hook in hooks:
                hook.remove()
        self._children: dict[nn.Module, list[Call]] = {}
        parents = {
            child: parent
            for parent in model.modules()
            for child in _children(parent)
            if not isinstance(parent, nn.ModuleList)
        }
        for call in self.calls:
            self._children.setdefault(parents.get(call.module, model), []).append(call)

    def inside(self, module: nn.Module) -> list[Call]:
        """The calls of a module's children, through any lists. Dropout does nothing here, and is left out."""
        return [
            call for call in self._children.get(module, []) if not isinstance(call.module, nn.Dropout | nn.Identity)
        ]


def _children(module: nn.Module) -> list[nn.Module]:
    return [item for child in module.children() for item in (child if isinstance(child, nn.ModuleList) else [child])]


class _RefuseClamps(TorchFunctionMode):
    """A clamp does nothing to most inputs, so comparing results would not reveal it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("clamp", "clip")) and args and args[0].is_floating_point():
            raise Unsupported("it clamps its activations")
        return func(*args, **(kwargs or {}))
