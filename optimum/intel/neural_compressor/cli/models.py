"""Loading models as the commands need them."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..conversion.errors import check_float_config
from ..evaluation.first_look import is_language_model
from ..kernels.devices import CPU
from ..loading import load_model, read_config, saved_class


def language_model_class(name: str) -> Any:
    config = read_config(name)
    try:
        model_class = saved_class(config)
    except ValueError:
        return AutoModelForCausalLM
    if not is_language_model(model_class, config):
        raise ValueError(f"{name} is a {model_class.__name__}, and this command takes a causal language model.")
    return model_class


def load_language_model(name: str, device: torch.device = CPU) -> Any:
    """A float model loads as float32: the reference for error, and the fastest float type on most CPUs."""
    if device != CPU:  # The only type that PyTorch's int4 op takes on CUDA.
        return load_model(name, language_model_class(name), dtype=torch.bfloat16, device_map=device)
    is_float = getattr(read_config(name), "quantization_config", None) is None
    return load_model(name, language_model_class(name), dtype=torch.float32 if is_float else "auto")


def check_reference(reference: str, name: str) -> None:
    check_float_config(read_config(reference))
    language_model_class(reference)
    ours, theirs = (read_config(each).get_text_config().vocab_size for each in (name, reference))
    if ours != theirs:
        raise ValueError(f"{name} has {ours:,} tokens and {reference} has {theirs:,}: it is another model.")


def weight_bytes(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).expanduser().glob("*.safetensors"))
