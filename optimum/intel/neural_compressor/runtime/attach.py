"""Giving a model the native path."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..nn.tensor import MatrixTensor
from .stack import Stack
from .stand_ins import ModelForward, stand_in_for_blocks
from .survey import block_outcomes


def attach(model: nn.Module) -> list[Stack]:
    """Each block is traced when it is first called. One that can't be native then says why."""
    own, inner = [], []
    for child in model.children():
        if not _holds_blocks(child):
            inner += attach(child)
        elif not any("forward" in vars(block) for block in child.children()):
            own.append(stack := Stack(child))  # type: ignore[arg-type]
            stand_in_for_blocks(stack)
    stacks = own + inner
    if (own or (inner and isinstance(model, PreTrainedModel))) and "forward" not in vars(model):
        model.forward = ModelForward(model, stacks)
    return stacks


def _holds_blocks(module: nn.Module) -> bool:
    if type(module) is not nn.ModuleList or not any(isinstance(each, MatrixTensor) for each in module.parameters()):
        return False
    mixes = (
        isinstance(each, GradientCheckpointingLayer) or "Attention" in type(each).__name__ for each in module.modules()
    )
    return any(mixes) and not any(isinstance(child, nn.ModuleList) for child in module)


@contextmanager
def attached(model: Any) -> Iterator[None]:
    """For a while, and without a word about blocks that run their own code."""
    plain = [module for module in model.modules() if "forward" not in vars(module)]
    try:
        attach(model)
        with block_outcomes(model):
            yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)
