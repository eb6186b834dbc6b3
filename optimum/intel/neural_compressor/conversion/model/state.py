"""Changing a model in ways that can be undone."""

import copy
from collections.abc import Iterator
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


def stop_rescaling(model: nn.Module) -> None:
    """RWKV's first run in eval mode divides weights in place, only to keep float16 from overflowing.

    A packed weight can't be changed, and one that was saved divided would be divided again. The config must be its own.
    """
    for module in (module for module in model.modules() if hasattr(module, "layers_are_rescaled")):
        config: Any = module.config
        if module.layers_are_rescaled and 0 < config.rescale_every < config.num_hidden_layers:
            raise ValueError(
                f"{type(model).__name__} has been run, which rescaled its weights in place: "
                "load it again, or load it with rescale_every=0."
            )
        config.rescale_every = 0


def cast(model: nn.Module, dtype: torch.dtype, keep: set[int] | frozenset[int] = frozenset()) -> None:
    """Makes new parameters, where `model.to` would change the ones that a snapshot or another model holds.

    Buffers are only ever widened: rotary frequencies need their digits.
    """
    for parameter, names in parameters_with_names(model):
        if parameter.is_floating_point() and parameter.dtype != dtype and id(parameter) not in keep:
            cast = nn.Parameter(parameter.to(dtype), parameter.requires_grad)
            set_tied(model, names, cast)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_floating_point() and dtype == torch.float32:
            setattr(*find_holder(model, name), buffer.float())


def relocate(model: nn.Module, device: torch.device, keep: set[int] | frozenset[int] = frozenset()) -> None:
    """As `cast`, but to a device."""
    for parameter, names in parameters_with_names(model):
        if parameter.device != device and id(parameter) not in keep:
            moved = nn.Parameter(parameter.to(device), parameter.requires_grad)
            set_tied(model, names, moved)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        setattr(*find_holder(model, name), buffer.to(device))


class Snapshot:
    """Which tensors, flags and config each module holds. No values are copied."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [(m, type(m), dict(m._parameters), dict(m._buffers), _flags(m)) for m in model.modules()]
        self.configs = {module: module.config for module in model.modules() if "config" in vars(module)}

    def restore(self) -> None:
        for module, module_class, parameters, buffers, flags in self.modules:
            module.__class__ = module_class
            vars(module).update(flags)
            module._parameters.update(parameters)
            module._buffers.update(buffers)
        for module, config in self.configs.items():
            module.config = config


def _flags(module: nn.Module) -> dict[str, bool]:
    return {name: value for name, value in vars(module).items() if isinstance(value, bool)}


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
