"""Checks that come before long work, and errors that name their layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from ..nn.tensor import MatrixTensor
from ..weight import is_finite
from .model.targets import Target, values_of


@contextmanager
def naming(target: Target) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{target.name} can't be quantized: {error}.") from error


def check_float_model(model: Any) -> None:
    """Its weights are left to `check_float_weights`, which takes longer."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"Expected a Transformers model, not {type(model).__name__}.")
    check_float_config(model.config)


def check_float_weights(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, MatrixTensor):
            raise ValueError(f"The model is already quantized ({name} is): start from the float model.")
        if parameter.is_meta and not hasattr(parameter, "read"):
            raise ValueError(f"{name} is on the device meta, and has no values: load the model without offloading.")
        if not is_finite(values_of(parameter)):
            raise ValueError(f"{name} holds NaN or infinity, so the model can't be quantized.")


def check_some_left(model: torch.nn.Module, chosen: list[Any]) -> None:
    if not chosen:
        raise ValueError(f"{type(model).__name__} has no layer left to quantize.")


def check_float_config(config: Any) -> None:
    # int8 is the mark of optimum-intel 1.x's folders.
    if getattr(config, "quantization_config", None) is not None or config.dtype == torch.int8:
        raise ValueError(f"{config.name_or_path or 'The model'} is already quantized: start from the float model.")
