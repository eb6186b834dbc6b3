"""Tiny random models of any architecture, and a tokenizer that fits them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast

DECODERS = [
    "llama",
    "gpt2",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "opt",
    "gpt_neox",
    "falcon",
    "bloom",
    "mamba",
]
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "jetmoe"]
VOCABULARY = 259
# Each size under all the names that architectures give it. No layer is square, and 128 divides no width.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size d_model word_embed_proj_dim": 64,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size d_ff n_inner": 160,
    "moe_intermediate_size shared_expert_intermediate_size": 96,
    "num_hidden_layers num_layers num_decoder_layers num_key_value_heads num_experts_per_tok": 2,
    "num_attention_heads num_experts num_local_experts n_routed_experts": 4,
    "head_dim d_kv kv_channels": 16,
    "max_position_embeddings": 128,
    "sliding_window attention_chunk_size": 8,
    "pad_token_id decoder_start_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    sizes = {config_class.attribute_map.get(name, name): size for key, size in SIZES.items() for name in key.split()}
    sizes = {name: size for name, size in sizes.items() if name in defaults}
    if "sliding_attention" in (defaults.get("layer_types") or ()):
        sizes["layer_types"] = ["sliding_attention", "full_attention"]
    elif defaults.get("sliding_window") is None:
        sizes.pop("sliding_window", None)
    return config_class(**sizes | overrides)


def tiny_model(model_type, auto_class=AutoModelForCausalLM, **config_overrides):
    """Float32, in eval mode, and the same at each call. The global random state is left alone."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class.from_config(tiny_config(model_type, **config_overrides), dtype=torch.float32)
        # With Transformers' own small weights and zero biases, a wrong layer would hardly move the logits.
        for name, parameter in model.named_parameters():
            if name.endswith("bias") or parameter.dim() > 1:
                parameter.normal_(std=0.1)
    return model.eval()


def tiny_tokenizer():
    """One token a byte."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}"
    return tokenizer


def token_ids(rows=2, length=24, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits_of(model, ids=None):
    ids = token_ids() if ids is None else ids
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder).logits


def relative_error(values, reference):
    return float((values.float() - reference.float()).norm() / reference.float().norm())


@torch.no_grad()
def with_weights_of(quantized, float_model):
    """`float_model`, changed to hold the values that the weights of `quantized` stand for."""
    for name, parameter in float_model.named_parameters():
        weight = quantized.get_parameter(name)
        parameter.copy_(weight.dequantize() if hasattr(weight, "matrices") else weight)
    return float_model
