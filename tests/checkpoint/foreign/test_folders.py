"""Folders that the real tools wrote, against the logits of the weights as those tools read them."""

import json
import pickle
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCModel, INCModelForCausalLM, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.checkpoint.foreign.samples import (
    EXACT,
    EXACT_TOLERANCE,
    NAMES,
    as_shards,
    copy_of,
    error_of,
    json_of,
    load,
    tensors_of,
)
from tests.tiny import logits_of, relative_error, token_ids

TOOLS = ("gptqmodel", "awq", "auto_round", "compressed_tensors", "neural_compressor")
IDS = token_ids() % 48


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_gives_the_logits_of_its_tool_on_the_native_path_without_that_tool(name, monkeypatch, notices):
    for tool in TOOLS:
        monkeypatch.setitem(sys.modules, tool, None)
    assert error_of(load(name, **EXACT), name) < EXACT_TOLERANCE
    assert not any("layer by layer" in notice for notice in notices())
    assert not any("does not use" in notice for notice in notices())


def test_scales_that_awq_left_on_the_inputs_are_saved_copied_and_merged_into(tmp_path):
    model = load("inc_awq", **EXACT)
    model.save_pretrained(tmp_path)
    for again in (INCModelForCausalLM.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        assert error_of(again, "inc_awq") < EXACT_TOLERANCE
    assert error_of(load("inc_awq"), "inc_awq") < 0.04
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).eval()
    expected = logits_of(adapted, IDS)
    assert relative_error(logits_of(adapted.merge_and_unload(), IDS), expected) < 0.05


@pytest.mark.parametrize("damage", [lambda scales: scales[1:], lambda scales: scales / 0, torch.Tensor.int])
def test_damaged_scales_on_the_inputs_are_refused(damage, tmp_path):
    key = "model.layers.0.mlp.up_proj.input_scale"
    with tensors_of(folder := copy_of("inc_awq", tmp_path)) as tensors:
        tensors[key] = damage(tensors[key])
    with pytest.raises(ValueError, match=r"damaged.*up_proj"):
        load(folder)


@pytest.mark.parametrize("name", ["gptq_v1_act_order", "gptq_gpt2", "compressed_experts"])
def test_by_default_no_matrix_is_float_and_the_saved_model_is_the_same(name, tmp_path, notices):
    model = load(name)
    floats = [key for key, each in model.named_parameters() if each.dim() > 1 and not isinstance(each, MatrixTensor)]
    assert floats == ["model.layers.0.mlp.gate.weight"] * (name == "compressed_experts")
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert error_of(model, name) < 0.04 and model.dtype == torch.float32
    assert len(notices()) == 1 and "embedding_bits=16" in notices()[0]
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits_of(again, IDS), logits_of(model, IDS))
    assert str(again.quantization_report) == str(model.quantization_report)
    assert again.quantization_config.imported_from in (tmp_path / "README.md").read_text()


def test_a_saved_act_order_model_is_refused_by_readers_that_would_ignore_the_order(tmp_path):
    load("gptq_v1_act_order").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_bytes())["quantization_config"]
    assert saved["optimum_inc"]["format_version"] == 3
    assert all("it has act-order" in str(group["weights"]) for group in saved["config_groups"].values())
    with tensors_of(tmp_path) as tensors:
        tensors["model.layers.0.mlp.down_proj.input_order"][0] = 96
    with pytest.raises(ValueError, match="does not name each input once"):
        INCModelForCausalLM.from_pretrained(tmp_path)


def test_an_adapter_merges_into_act_order_layers(tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(load("gptq_v1_act_order", **EXACT), config).eval()
    expected = logits_of(adapted, IDS)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits_of(INCModelForCausalLM.from_pretrained(tmp_path), IDS), expected) < 0.05


def test_another_class_and_another_type_can_be_asked_for(tmp_path):
    folder = copy_of("awq", tmp_path)
    body = INCModel.from_pretrained(folder, dtype=torch.bfloat16, use_safetensors=True, use_cache=False)
    assert body.dtype == torch.bfloat16 and not body.config.use_cache
    assert relative_error(body(IDS)[0].float(), load("awq").model(IDS)[0]) < 0.06


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_early_autogptq(folder):
    with json_of(folder / "config.json") as config, json_of(folder / "quantize_config.json") as beside:
        del config["quantization_config"], beside["quant_method"]
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")


def as_early_awq(folder):
    with json_of(folder / "config.json") as config:
        del config["quantization_config"]
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "version": "GEMM"}')


def as_early_compressor(folder):
    with json_of(folder / "config.json") as config:
        config["compression_config"] = config.pop("quantization_config")


def with_its_tied_head(folder):
    with tensors_of(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("gptq_v1_act_order", as_shards),
        ("awq", as_pickle),
        ("gptq_v1_act_order", as_early_autogptq),
        ("awq", as_early_awq),
        ("compressed_mixed", as_early_compressor),
        ("awq", with_its_tied_head),
    ],
)
def test_the_same_tensors_in_other_files_give_the_same_model(name, rewrite, tmp_path):
    rewrite(folder := copy_of(name, tmp_path))
    model = load(folder, **EXACT)
    assert error_of(model, name) < EXACT_TOLERANCE and model.lm_head.weight is model.model.embed_tokens.weight


def test_a_branch_on_the_hub_loads(hub, tmp_path):
    as_shards(folder := copy_of("gptq_v1_act_order", tmp_path))
    hub.files["them/gptq", "4bit"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert (
        error_of(INCModelForCausalLM.from_pretrained("them/gptq", revision="4bit", **EXACT), "gptq_v1_act_order")
        < EXACT_TOLERANCE
    )


def with_a_packed_head(tmp_path):
    with tensors_of(folder := copy_of("awq", tmp_path)) as tensors:
        for part in ("qweight", "qzeros", "scales"):
            width = 48 if part == "scales" else 6
            tensors[f"lm_head.{part}"] = tensors[f"model.layers.0.self_attn.q_proj.{part}"][:, :width].clone()
    return folder


def test_a_packed_head_is_no_longer_tied_to_its_float_embedding(tmp_path):
    load(with_a_packed_head(tmp_path)).save_pretrained(tmp_path / "saved")
    model = INCModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(
        model.lm_head.weight.dequantize(), model.model.layers[0].self_attn.q_proj.weight.dequantize()[:48]
    )
    assert model.model.embed_tokens.weight.matrices[0].scheme.bits == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_config": INCWeightQuantizationConfig()}, "already quantized"),
        ({"embedding_bits": 4}, "embedding_bits=4"),
        ({"compute_dtype": "fp8"}, "compute_dtype='fp8'"),
        ({"variant": "fp16"}, "variant is not supported"),
        ({"file_name": "other.safetensors"}, "other.safetensors"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load("awq", **options)


def test_a_float_model_with_a_config_saved_beside_it_stays_float(float_folder, tmp_path):
    as_pickle(folder := shutil.copytree(float_folder, tmp_path / "float"))
    INCWeightQuantizationConfig().save_pretrained(folder)
    assert torch.equal(logits_of(load(folder)), logits_of(load(float_folder)))


def test_the_options_of_importing_are_refused_for_a_float_model(float_folder):
    with pytest.raises(ValueError, match="embedding_bits is for a model that another tool quantized"):
        load(float_folder, embedding_bits=16)


def test_weights_that_the_model_does_not_use_are_named(tmp_path, notices):
    with tensors_of(folder := copy_of("awq", tmp_path)) as tensors:
        tensors |= {key: torch.ones(4) for key in ("mtp.0.norm.weight", "mtp.fc.weight", "model.layers.0.gain")}
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    assert error_of(load(folder, **EXACT), "awq") < EXACT_TOLERANCE
    (notice,) = notices()
    assert notice.endswith("that it will not save: model.layers.0.gain, mtp.")


def test_a_packed_head_that_the_class_does_not_have_is_named(tmp_path, notices):
    INCModel.from_pretrained(with_a_packed_head(tmp_path), **EXACT)
    assert any(notice.endswith("that it will not save: lm_head.") for notice in notices())
