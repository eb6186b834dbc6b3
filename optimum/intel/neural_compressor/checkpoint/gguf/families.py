"""The models that llama.cpp runs as Transformers does, and their settings under its names.

llama.cpp fixes in code much that Transformers reads from config.json. A model that differs there is refused.
"""

from dataclasses import dataclass
from typing import Any

import gguf
from gguf import MODEL_ARCH

from ..narrowing import WIDTHS_KEY

SILU, GELU = ("silu", "swish"), ("gelu_pytorch_tanh", "gelu_new", "gelu")
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH
    activations: tuple[str, ...] = SILU
    biased: tuple[str, ...] = ()  # The layers whose bias llama.cpp reads.
    pairs_rotary_rows: bool = False
    norms_add_one: bool = False
    has_own_head: bool = True  # Or it always takes the embedding.
    slides: bool = False  # Whether llama.cpp reads a sliding window.
    blocks_at_27b: int | None = None  # llama.cpp knows that model by its depth, and scales its attention otherwise.

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.architecture]


_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA = Family(MODEL_ARCH.LLAMA, biased=(*_QKV, "o_proj", "gate_proj", "up_proj", "down_proj"), pairs_rotary_rows=True)
_GEMMA3 = Family(MODEL_ARCH.GEMMA3, GELU, norms_add_one=True, slides=True, blocks_at_27b=62)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family(MODEL_ARCH.QWEN2, biased=_QKV),
    "qwen3": Family(MODEL_ARCH.QWEN3),
    "gemma": Family(MODEL_ARCH.GEMMA, GELU, norms_add_one=True, has_own_head=False),
    "gemma2": Family(MODEL_ARCH.GEMMA2, GELU, norms_add_one=True, has_own_head=False, slides=True, blocks_at_27b=46),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(f"its model_type is {config.model_type}, and only these are written: {', '.join(FAMILIES)}")
    family, text = FAMILIES[config.model_type], config.get_text_config()
    if obstacle := _obstacle(family, text):
        raise ValueError(f"llama.cpp's {family.name} has no counterpart of {obstacle}")
    if getattr(config, WIDTHS_KEY, None):
        raise ValueError("its blocks are cut to widths of their own")
    return family


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def describe_blocks(writer: gguf.GGUFWriter, family: Family, config: Any) -> list[str]:
    """`config` is that of the text model. Returns what llama.cpp will do otherwise."""
    notes, context = [], config.max_position_embeddings
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if family.slides:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_sliding_period(config) or 0)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    elif (window := _unread_window(config)) and window < context:
        notes.append(f"llama.cpp's {family.name} has no sliding window, so the context is {window:,}, not {context:,}.")
        context = window
    writer.add_context_length(context)
    if _activation(config) == "gelu":
        notes.append("llama.cpp approximates GELU by tanh.")
    return notes


def _obstacle(family: Family, config: Any) -> str | None:
    if (activation := _activation(config)) not in family.activations:
        return f"the activation {activation}"
    if getattr(config, "use_bidirectional_attention", False):
        return "use_bidirectional_attention"
    if getattr(config, "attention_bias", False) and "o_proj" not in family.biased:
        return "attention_bias"
    if not (family.has_own_head or config.tie_word_embeddings):
        return "tie_word_embeddings=False"
    usual_head = config.hidden_size // config.num_attention_heads
    if family.architecture == MODEL_ARCH.QWEN2 and head_size(config) != usual_head:
        return f"head_dim={config.head_dim}"
    if not family.slides:
        return None
    scalar = usual_head if config.num_hidden_layers == family.blocks_at_27b else head_size(config)
    if config.query_pre_attn_scalar != scalar:
        return f"query_pre_attn_scalar={config.query_pre_attn_scalar}: it takes {scalar}"
    is_gemma2 = family.architecture == MODEL_ARCH.GEMMA2
    if bool(config.attn_logit_softcapping) != is_gemma2:
        return f"attn_logit_softcapping={config.attn_logit_softcapping}"
    if is_gemma2 and not config.final_logit_softcapping:
        return f"final_logit_softcapping={config.final_logit_softcapping}"
    if _sliding_period(config) is None:
        return "layer_types that are not runs of sliding blocks, all as long, with one full block after each"
    return None


def _activation(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def _sliding_period(config: Any) -> int | None:
    """Each so many blocks, one attends to everything."""
    slides = [kind == SLIDING for kind in config.layer_types]
    period = slides.index(False) + 1 if False in slides else 0
    fits = period > 1 and slides == [(index + 1) % period > 0 for index in range(len(slides))]
    return period if fits else None


def _unread_window(config: Any) -> int | None:
    """Up to that many tokens, attending to all of them is the same."""
    slides = config.model_type == "mistral" or SLIDING in (getattr(config, "layer_types", None) or ())
    return config.sliding_window if slides else None
