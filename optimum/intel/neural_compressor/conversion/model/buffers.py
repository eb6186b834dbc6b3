"""Buffers that loading computes, such as rotary frequencies and Gemma's embedding scale. No folder stores them."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights

from ...nn.layers import find_holder


def compute_buffers_anew(model: Any, dtype: torch.dtype) -> None:
    """Gives them the values that loading the model as `dtype` will. Its earlier type may have rounded them."""
    unstored = {
        f"{path}.{name}".removeprefix("."): buffer
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None and buffer.is_floating_point() and not buffer.is_meta
    }
    fresh = _as_loaded(model, dtype) if unstored else {}
    for name in unstored.keys() & fresh.keys():
        old, new = unstored[name], fresh[name].to(unstored[name].device)
        if old.shape == new.shape and _differ_by_rounding(old, new):  # Any other value is the user's choice.
            setattr(*find_holder(model, name), new)


def _as_loaded(model: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    usual = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
            return dict(type(model)(copy.deepcopy(model.config)).named_buffers())
    except TypeError:  # Its class takes more than a config.
        return {}
    finally:
        torch.set_default_dtype(usual)


def _differ_by_rounding(old: torch.Tensor, new: torch.Tensor) -> bool:
    return any(torch.equal(old.to(narrow), new.to(narrow)) for narrow in (torch.bfloat16, torch.float16))
