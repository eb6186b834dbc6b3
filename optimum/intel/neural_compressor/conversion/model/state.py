"""Changing a model in ways that can be undone."""

import copy
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...nn.layers import find_holder, parameters_with_names, set_tied
from ...nn.tensor import MatrixTensor


def float_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if not isinstance(parameter, MatrixTensor)}


def replaced_since(before: dict[str, torch.Tensor], module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: new.detach() for name, new in float_parameters(module).items() if new is not before[name]}


def replace_parameter(module: nn.Module, name: str, values: torch.Tensor) -> None:
    setattr(*find_holder(module, name), nn.Parameter(values, module.get_parameter(name).requires_grad))


def give_own_config(model: Any) -> None:
    """Quantizing changes the config, which another model may share."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if "config" in vars(module):
            module.config = copies.get(id(module.config), module.config)


def stop_rescaling(model: Any, dtype: torch.dtype | None = None) -> None:
    """RWKV's first run in eval mode divides weights in place, only to keep float16 from overflowing.

    A packed weight can't be changed, and one that was saved divided would be divided again. The config must be its own.
    """
    for module in (module for module in model.modules() if hasattr(module, "layers_are_rescaled")):
        if 0 < module.config.rescale_every < module.config.num_hidden_layers:
            if module.layers_are_rescaled:
                raise ValueError(f"{type(model).__name__} has rescaled its weights in place in a run: load it again.")
            if (dtype or model.dtype) == torch.float16:
                raise ValueError(f"Quantized, {type(model).__name__} may overflow in float16: use bfloat16.")
        module.config.rescale_every = 0


def cast(
    model: nn.Module, dtype: torch.dtype | None, device: torch.device | None = None, keep: Container[int] = ()
) -> None:
    """Makes new parameters, where `model.to` would change the ones that a snapshot or another model holds.

    `keep` has the ids of those to leave. Buffers are only ever widened: rotary frequencies need their digits.
    """
    for old, names in parameters_with_names(model):
        new_dtype, new_device = (old.is_floating_point() and dtype) or old.dtype, device or old.device
        if id(old) not in keep and (new_dtype, new_device) != (old.dtype, old.device):
            set_tied(model, names, nn.Parameter(old.to(new_device, new_dtype), old.requires_grad))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        widens = buffer.is_floating_point() and dtype == torch.float32
        setattr(*find_holder(model, name), buffer.to(device, dtype if widens else None))


class Snapshot:
    """Which tensors, flags and config each module holds. No values are copied."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = []
        for module in model.modules():
            plain = {name: value for name, value in vars(module).items() if name == "config" or type(value) is bool}
            self.modules.append((module, type(module), plain, dict(module._parameters), dict(module._buffers)))

    def restore(self) -> None:
        for module, module_class, plain, parameters, buffers in self.modules:
            module.__class__ = module_class
            vars(module).update(plain)
            module._parameters.update(parameters)
            module._buffers.update(buffers)


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
