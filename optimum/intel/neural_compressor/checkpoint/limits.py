"""Refusing a config.json that is absurd, before it takes time or memory. docs/format.md states the limits."""

import re
from collections.abc import Callable
from typing import Any

from .manifest import QUANT_METHOD, is_ours

# Configs and constructors loop over these in Python, so even a model without weights would not be finished.
MOST = {
    r"(num|n)_\w*layers?|\w*coder_layers|\w*layers_per_block|depths?": 1_024,
    r"(num|n|\w*coder)_\w*(heads?|experts)": 65_536,
    r"num_labels": 1_000_000,
}
# What a model computes and its files don't hold: tables of positions, masks, a pooler.
MOST_UNSTORED_WEIGHTS = 100_000_000
MOST_BUFFER_VALUES = 2_000_000_000


def check_settings(values: dict[str, Any]) -> None:
    """`values` are those of a config.json, or of a part of it."""
    for key, value in values.items():
        if key.endswith("config") and isinstance(value, dict):
            check_settings(value)
        most = next((most for pattern, most in MOST.items() if re.fullmatch(pattern, key)), None)
        counts = value if isinstance(value, list) else [value]
        if most and any(type(count) is int and count > most for count in counts):
            raise ValueError(f"{key} is {value}, and optimum-inc takes at most {most:,}")
    names = values.get("architectures") or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"architectures is {names!r}, but must be a list of names")
    if isinstance(dtype := values.get("dtype", values.get("torch_dtype")), int | float | list):
        raise ValueError(f"dtype is {dtype!r}, but must be the name of a type")
    # Transformers passes over a method that it does not know, and makes up the weights.
    if is_ours(stored := values.get("quantization_config", {})) and stored.get("quant_method") != QUANT_METHOD:
        raise ValueError(f"quant_method is {stored.get('quant_method')!r}, but must be {QUANT_METHOD!r}")


def check_size(model: Any, stored_values: int, skipped: set[str]) -> None:
    """`model` is on the meta device. Transformers would make up all that the files lack, and only then report it."""
    body = {id(parameter) for parameter in model.base_model.parameters()}  # A new head is the user's wish.
    skipped = skipped | model.all_tied_weights_keys.keys()
    wanted = sum(each.numel() for name, each in model.named_parameters() if id(each) in body and name not in skipped)
    if wanted > stored_values + MOST_UNSTORED_WEIGHTS:
        raise ValueError(f"config.json asks for {wanted:,} weights, and the files hold {stored_values:,} values")
    if (buffers := sum(buffer.numel() for buffer in model.buffers())) > MOST_BUFFER_VALUES:
        raise ValueError(
            f"config.json asks for buffers of {buffers:,} values, and optimum-inc takes at most {MOST_BUFFER_VALUES:,}"
        )


def from_dict(stock: Callable[..., Any], config_dict: dict[str, Any], **kwargs: Any) -> Any:
    """For our folders in Transformers' own classes."""
    if is_ours(config_dict.get("quantization_config")):
        try:
            check_settings(config_dict)
        except ValueError as error:
            raise ValueError(f"config.json is damaged: {error}.") from None
    return stock(config_dict, **kwargs)
