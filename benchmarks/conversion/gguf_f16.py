"""Writes a Llama checkpoint as the F16 GGUF that llama.cpp's quantizer reads."""

from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, PretrainedConfig


def pair_rotary_rows(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates adjacent rows."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def unpair_rotary_rows(weight: torch.Tensor, heads: int) -> torch.Tensor:
    return weight.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def tensor_names(config: PretrainedConfig) -> gguf.TensorNameMap:
    """From Transformers' names to llama.cpp's."""
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError(
            f"This {config.model_type} model can't be written for llama.cpp: only Llama models with unscaled rotary "
            "embeddings can. Leave llama.cpp out."
        )
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)


def write_f16(source: Path, path: Path) -> None:
    config = AutoConfig.from_pretrained(source)
    names = tensor_names(config)
    writer = gguf.GGUFWriter(path, "llama")
    _describe(writer, config)
    for shard in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if name.endswith("inv_freq") or (name == "lm_head.weight" and config.tie_word_embeddings):
                continue
            if ".q_proj." in name:
                tensor = pair_rotary_rows(tensor, config.num_attention_heads)
            elif ".k_proj." in name:
                tensor = pair_rotary_rows(tensor, config.num_key_value_heads)
            tensor = tensor.half() if tensor.ndim == 2 else tensor.float()
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")) or name, tensor.numpy())
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: gguf.GGUFWriter, config: PretrainedConfig) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # Every engine is given token ids.
