"""Language models of 1 to 2 billion weights, by the sizes in their config.json. What is left out is the default."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig


@dataclass(frozen=True)
class Shape:
    title: str
    model_type: str
    sizes: dict[str, Any]

    def config(self) -> Any:
        return AutoConfig.for_model(self.model_type, tie_word_embeddings=True, **self.sizes)


LLAMA = Shape(
    "Llama-3.2-1B",
    "llama",
    {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
)
SHAPES = {
    "llama": LLAMA,
    "qwen3.5": Shape(
        "Qwen3.5-2B",
        "qwen3_5_text",
        {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        },
    ),
    "lfm2": Shape(
        "LFM2-1.2B",
        "lfm2",
        {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    "gemma4": Shape(
        "Gemma-4-E2B",
        "gemma4_text",
        {
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        },
    ),
}
