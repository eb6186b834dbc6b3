"""What we don't read is refused by name, and damage is an error."""

import re
from functools import partial

import pytest
import torch

from tests.checkpoint.foreign.samples import (
    as_shards,
    copy_of,
    json_of,
    load,
    tensors_of,
)
from tests.damage import change_a_tensor, change_a_value, count_refusals, cut_short
from tests.tiny import logits_of, token_ids

DOWN = "model.layers.0.mlp.down_proj"


def group_of(**weights):
    return {
        "config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"} | weights}}
    }


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "fp8"}, "can't be imported: it has quant_method='fp8'"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "version='GEMV'"),
        ("awq", {"backend": "llm-awq"}, "backend='llm-awq'"),
        ("awq", {"group_size": 64}, "is damaged: .*scales \\[3, 64\\].* 4 bits in groups of 64"),
        ("gptq_gpt2", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq_gpt2", {"checkpoint_format": "gptq_v2"}, "wrong version of GPTQ"),
        ("gptq_gpt2", {"bits": 5}, "bits=5"),
        ("gptq_gpt2", {"bits": 8}, "is damaged: .* at 8 bits"),
        ("gptq_gpt2", {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ("gptq_gpt2", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq_gpt2", {"weight_dtype": "nf4"}, "weight_dtype='nf4'"),
        ("auto_round_gptq", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("auto_round_gptq", {"extra_config": {"x": {"act_bits": 8}}}, "act_bits=8"),
        ("auto_round_gptq", {"packing_format": "auto_round:fp8_static"}, "packing_format='auto_round:fp8_static'"),
        ("compressed_mixed", {"format": "marlin-24"}, "format='marlin-24'"),
        ("compressed_mixed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed_mixed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed_mixed", group_of(type="float"), "type='float'"),
        ("compressed_mixed", group_of(strategy="block"), "strategy='block'"),
        ("compressed_w8a8", group_of(), "values that 4 bits can't hold"),
        ("compressed_w8a8", group_of(num_bits=8, symmetric=False), "weight_zero_point is missing"),
    ],
)
def test_settings_that_we_do_not_read_or_that_do_not_fit_are_named(name, settings, message, tmp_path):
    with json_of((folder := copy_of(name, tmp_path)) / "config.json") as config:
        config["quantization_config"] |= settings
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("awq", {"num_hidden_layers": 2}, "the weights of model.layers.1.self_attn.q_proj are missing"),
        ("awq", {"vocab_size": 10**9}, "embed_tokens.weight is [48, 64], but config.json makes it [1000000000, 64]"),
        ("awq", {"intermediate_size": 2**34}, "64 outputs by 17179869184 inputs"),
        ("awq", {"tie_word_embeddings": False}, "the weights of lm_head are missing"),
        ("compressed_experts", {"num_experts": 4, "num_local_experts": 4}, "has 4 experts"),
    ],
)
def test_a_model_of_other_sizes_than_its_tensors_is_never_allocated(name, sizes, message, tmp_path):
    with json_of((folder := copy_of(name, tmp_path)) / "config.json") as config:
        config |= sizes
    with pytest.raises(ValueError, match=re.escape(message)):
        load(folder)


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"model.layers.0.mlp.act.scales": torch.ones(96)}, "output of an activation"),
        ({f"{DOWN}.lora_A": torch.ones(96)}, "has a tensor lora_A"),
        ({f"{DOWN}.bias": torch.ones(64)}, "has a bias"),
        ({f"{DOWN}.scales": torch.full((3, 64), torch.inf)}, "scales hold NaN or infinity"),
        ({"model.layers.1.mlp.down_proj.qweight": torch.ones(1)}, "stores model.layers.1.mlp.down_proj"),
    ],
)
def test_a_tensor_that_would_be_ignored_or_spoil_the_model_is_named(added, message, tmp_path):
    with tensors_of(folder := copy_of("awq", tmp_path)) as tensors:
        tensors |= added
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_missing_shard_and_one_outside_the_folder_are_errors(tmp_path):
    as_shards(folder := copy_of("awq", tmp_path))
    (folder / "part-1.safetensors").rename(tmp_path / "part-1.safetensors")
    with pytest.raises(ValueError, match=r"part-1\.safetensors is missing"):
        load(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("part-1", "../part-1"))
    with pytest.raises(ValueError, match="outside its folder"):
        load(folder)


@pytest.mark.parametrize("name", ["gptq_v2_mixed", "awq", "auto_round_gptq", "compressed_mixed", "intel_rtn"])
def test_random_damage_is_an_error_that_names_the_folder_or_does_no_harm(name, tmp_path):
    damages = [
        ("config.json", partial(change_a_value, within=("quantization_config",))),
        *[("model.safetensors", damage) for damage in (change_a_tensor, change_a_tensor, cut_short)],
    ]

    def run(folder):
        return logits_of(load(folder), token_ids() % 48)

    assert count_refusals(run, copy_of(name, tmp_path), damages, cases=16) >= 8


def test_zero_points_that_tools_store_differently_are_refused_if_the_tool_is_not_named(tmp_path):
    with json_of((folder := copy_of("gptq_v1_act_order", tmp_path)) / "config.json") as config:
        del config["quantization_config"]["meta"]
    with pytest.raises(ValueError, match=r"can't be imported: .*zero points of 0"):
        load(folder)


def test_act_order_without_the_order_is_an_error(tmp_path):
    with tensors_of(folder := copy_of("gptq_v1_act_order", tmp_path)) as tensors:
        del tensors[f"{DOWN}.g_idx"]
    with pytest.raises(ValueError, match=r"down_proj.*g_idx is missing"):
        load(folder)
