"""Rotary positions as llama.cpp takes them."""

import math
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH, RopeScalingType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .families import SLIDING, Family, head_size

# `dynamic` begins to scale only past the model's context.
UNSCALED = ("default", "dynamic")
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def paired_rows(rows: int, head: int) -> torch.Tensor:
    """The order in which llama.cpp's Llama wants queries and keys. It rotates adjacent rows of a head together, where
    Transformers rotates row i with row i + head / 2."""
    return torch.arange(rows).view(-1, 2, head // 2).mT.flatten()


def describe_rotary(writer: gguf.GGUFWriter, family: Family, config: Any) -> torch.Tensor | None:
    """Returns what each frequency is divided by, where that takes a tensor."""
    rope, size = config.rope_parameters, head_size(config)
    is_gemma3 = family.architecture == MODEL_ARCH.GEMMA3
    if is_gemma3:
        _check(family, "rope_type of the sliding blocks", rope[SLIDING]["rope_type"], "default")
        writer.add_rope_freq_base_swa(rope[SLIDING]["rope_theta"])
        rope = rope["full_attention"]
    kind = rope["rope_type"]
    _check(family, "partial_rotary_factor", rope.get("partial_rotary_factor"), None, 1)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind == "llama3" and family.architecture == MODEL_ARCH.LLAMA:
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        return rope["rope_theta"] ** -(torch.arange(0, size, 2) / size) / scaled
    _check(family, "rope_type", kind, *UNSCALED, "linear", *["yarn"] * (not is_gemma3))
    if kind not in UNSCALED:
        writer.add_rope_scaling_type(RopeScalingType(kind))
        factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
        writer.add_rope_scaling_factor(factor)
    if kind == "yarn":
        for name, default in YARN_DEFAULTS.items():
            _check(family, name, rope.get(name), None, default)
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        _, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        writer.add_rope_scaling_attn_factors(magnitude / (1 + 0.1 * math.log(factor)))  # llama.cpp multiplies by that.
    return None


def _check(family: Family, name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise ValueError(f"llama.cpp's {family.name} has no counterpart of {name}={value}")
