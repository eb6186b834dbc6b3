"""Checks that come before long work, and errors that name their layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from ..configuration.weight_spec import Method, WeightSpec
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
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"Expected a Transformers model, not {type(model).__name__}.")
    check_float_config(model.config)
    check_float_weights(model)


def check_float_weights(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, MatrixTensor):
            raise ValueError(f"The model is already quantized ({name} is): start from the float model.")
        if parameter.is_meta and not hasattr(parameter, "read"):
            raise ValueError(f"{name} is on the device meta, and has no values: load the model without offloading.")
        if not is_finite(values_of(parameter)):
            raise ValueError(f"{name} holds NaN or infinity, so the model can't be quantized.")


def check_method(model: Any, spec: WeightSpec) -> None:
    needs_gradients = spec.max_bytes or spec.method in (Method.TEQ, Method.AUTOROUND, Method.BEST)
    if needs_gradients and (torch.is_inference_mode_enabled() or any(p.is_inference() for p in model.parameters())):
        needs = "max_size" if spec.max_bytes else f"The method {spec.method}"
        raise ValueError(f"{needs} needs gradients: load and quantize the model outside torch.inference_mode().")
    if spec.method == Method.BEST and (not model.can_generate() or model.config.is_encoder_decoder):
        raise ValueError(f"The method best is for causal language models, not {type(model).__name__}: use gptq.")


def check_float_config(config: Any) -> None:
    if (
        getattr(config, "quantization_config", None) is not None or config.dtype == torch.int8
    ):  # The mark of old folders.
        raise ValueError(f"{config.name_or_path or 'The model'} is already quantized: start from the float model.")
