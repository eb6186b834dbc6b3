"""Tiny models with each feature of the native path: a name, a model type, and changes to its config."""


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 100.0} | parameters}


LONG = {"long_factor": [4.0] * 8, "short_factor": [1.0] * 8, "factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "biases and a tied head": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "one key head": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "odd widths": ("llama", {"hidden_size": 80, "intermediate_size": 50, "num_attention_heads": 10, "head_dim": 16}),
    "wide heads": ("llama", {"head_dim": 256, "hidden_act": "gelu"}),
    "relu": ("llama", {"hidden_act": "relu"}),
    "mistral": ("mistral", {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", rope(rope_type="default", partial_rotary_factor=0.5)),
    "gemma": ("gemma", {}),
    "gemma2": (
        "gemma2",
        {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    ),
    "gemma3": ("gemma3_text", {}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "linear rope": ("llama", rope(rope_type="linear", factor=4.0)),
    "yarn": ("llama", rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)),
    "llama3 rope": (
        "llama",
        rope(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "dynamic rope": ("llama", rope(rope_type="dynamic", factor=4.0) | {"max_position_embeddings": 42}),
    "longrope": ("llama", rope(rope_type="longrope", original_max_position_embeddings=42, **LONG)),
}
