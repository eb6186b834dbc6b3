import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers import AutoTokenizer

from optimum.intel.neural_compressor import INCModelForCausalLM, save_low_bit
from tests.tiny import logits_of, tiny_model, tiny_tokenizer

load = INCModelForCausalLM.from_pretrained


def test_a_folder_holds_safetensors_json_and_the_tokenizer(model, tmp_path):
    model.generation_config.temperature = 0.3
    model.save_pretrained(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors", ".json", ".jinja", ".md"}
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny_tokenizer().chat_template
    assert json.loads((tmp_path / "generation_config.json").read_text())["temperature"] == 0.3
    assert json.loads((tmp_path / "inc_config.json").read_text())["format_version"] == 2
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(("bits", "bits_a_weight"), [(4, 4 + (16 + 4) / 128), (8, 8 + (16 + 8) / 128)])
def test_the_size_is_what_the_bits_predict_with_a_tied_weight_once(bits, bits_a_weight, quantized, tmp_path):
    sizes = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 512, "vocab_size": 2048}
    model = quantized("llama", sizes | {"tie_word_embeddings": True}, bits=bits, group_size=128)
    model.save_pretrained(tmp_path)
    table = 2048 * 512
    predicted = ((model.num_parameters() - table) * bits_a_weight + table * (8 + 16 / 128)) / 8
    assert (tmp_path / "model.safetensors").stat().st_size == pytest.approx(predicted, rel=0.02)


@pytest.mark.parametrize("group_size", [8, 16, 32, -1])
@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_scheme_comes_back_the_same(bits, sym, group_size, quantized, tmp_path):
    options = {"bits": bits, "sym": sym, "group_size": group_size, "embedding_bits": bits}
    model = quantized("llama", {"intermediate_size": 67}, **options)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))


def test_shards_load_and_go_when_the_model_is_saved_whole(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_loaded_model_saves_the_same_files_even_over_its_own_folder(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    load(folder).save_pretrained(folder)
    after = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert after.keys() == before.keys()
    assert all(
        after[name] == before[name] for name in ("model.safetensors", "config.json", "inc_config.json", "README.md")
    )


def test_a_folder_reveals_neither_the_calibration_text_nor_its_path(quantized, tmp_path):
    (notes := tmp_path / "secret.txt").write_text("a secret plan " * 20)
    quantized(quant_method="gptq", dataset=notes, tokenizer=tiny_tokenizer()).save_pretrained(tmp_path / "out")
    assert not [path for path in (tmp_path / "out").iterdir() if b"secret" in path.read_bytes()]


def test_float_embeddings_that_are_tied_are_stored_once(quantized, tmp_path):
    model = quantized("llama", {"tie_word_embeddings": True}, embedding_bits=16)
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))


def make_float(layer):
    layer.weight = nn.Parameter(layer.weight.dequantize() * 1.5)


UNTYING = {
    "float state": lambda model: model.load_state_dict(
        tiny_model("llama", tie_word_embeddings=True).state_dict(), assign=True
    ),
    "float state with a head of its own": lambda model: model.load_state_dict(
        tiny_model("llama", tie_word_embeddings=False).state_dict(), assign=True
    ),
    "quantized state": lambda model: model.load_state_dict(model.state_dict(), assign=True),
    "float head": lambda model: make_float(model.lm_head),
    "float embedding": lambda model: make_float(model.model.embed_tokens),
}


@pytest.mark.parametrize("embedding_bits", [4, 8])
@pytest.mark.parametrize("way", UNTYING)
def test_a_tied_model_whose_layers_were_given_other_weights_comes_back_the_same(
    way, embedding_bits, quantized, tmp_path, general_path
):
    model = quantized("llama", {"tie_word_embeddings": True}, embedding_bits=embedding_bits)
    UNTYING[way](model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))
    if way == "float state":
        assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("layer", ["model.layers.0.mlp.up_proj", "model.norm"])
@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), "torch.nn.utils.prune"),
        (lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()), "parametrization Tanh"),
        (nn.utils.weight_norm, "WeightNorm"),
    ],
)
def test_a_mask_or_parametrization_is_refused_by_name_and_nothing_is_written(change, kind, layer, quantized, tmp_path):
    change((model := quantized()).get_submodule(layer))
    with pytest.raises(ValueError, match=rf"{layer}\.weight has .*{kind}"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_mask_that_was_made_permanent_on_a_float_weight_is_saved(quantized, tmp_path):
    make_float(layer := (model := quantized()).model.layers[0].mlp.up_proj)
    prune.remove(prune.l1_unstructured(layer, "weight", 0.5), "weight")
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).model.layers[0].mlp.up_proj.weight, layer.weight)


@pytest.mark.parametrize("option", [{"repo_id": "a"}, {"safe_serialization": False}, {"variant": "a"}], ids=str)
def test_an_option_of_saving_that_has_no_effect_is_refused(option, model, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        model.save_pretrained(tmp_path, **option)


def test_only_the_main_process_saves(model, tmp_path):
    model.save_pretrained(tmp_path / "out", is_main_process=False)
    assert not (tmp_path / "out").exists()


def test_a_float_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not quantized"):
        save_low_bit(tiny_model("llama"), tmp_path)
