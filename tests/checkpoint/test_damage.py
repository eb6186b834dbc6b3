"""Whatever happens to a folder, it is refused by name or gives what it gave. test_reader.py has the exact messages."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, ResNetConfig

import optimum.intel.neural_compressor as inc
from optimum.intel.neural_compressor.checkpoint.manifest import Manifest
from optimum.intel.neural_compressor.checkpoint.reader import Reader
from optimum.intel.neural_compressor.checkpoint.report import Report
from optimum.intel.neural_compressor.integrations.hf_quantizer import quantize_in_place
from tests.damage import (
    ODD_VALUES,
    change_a_tensor,
    change_a_value,
    change_json,
    change_tensors,
    count_refusals,
    cut_short,
    places_in,
    put,
    remove,
)
from tests.tiny import logits_of, tiny_model

HERE = Path(__file__).parent
INDEX = "model.safetensors.index.json"
OURS = ("quantization_config", "optimum_inc")
DAMAGES = [
    ("*config.json", cut_short),
    ("*.safetensors", cut_short),
    *[("*.safetensors", change_a_tensor)] * 3,
    *[("config.json", partial(change_a_value, within=OURS))] * 2,
    ("inc_config.json", change_a_value),
]
Decoder = inc.INCModelForCausalLM
either_loader = pytest.mark.parametrize("loader", [Decoder, AutoModelForCausalLM])


@pytest.fixture
def sharded(tmp_path):
    Decoder.from_pretrained(HERE / "format_1").save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    return tmp_path / "sharded"


@pytest.fixture
def plain(tmp_path):
    return shutil.copytree(HERE / "format_1", tmp_path / "plain")


def test_a_damaged_decoder_is_refused_or_computes_the_same(sharded):
    damages = [*DAMAGES, ("*.safetensors", remove), (INDEX, cut_short), (INDEX, change_a_value)]
    # Another `rounding` is no damage, and moves the logits a little.
    assert count_refusals(lambda path: logits_of(Decoder.from_pretrained(path)), sharded, damages, 66, 0.02) >= 50


def test_a_damaged_int8_model_is_refused_or_computes_the_same(tmp_path):
    @torch.no_grad()
    def run(path):
        return transformers.AutoModelForAudioClassification.from_pretrained(path)(torch.ones(1, 32, 16)).logits

    assert count_refusals(run, shutil.copytree(HERE / "format_2", tmp_path / "copy"), DAMAGES, 32) >= 22


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_any_value_in_the_description_of_the_weights_is_read_or_named(version):
    text = json.dumps(json.loads((HERE / version / "config.json").read_text())[OURS[0]][OURS[1]])
    refusals = 0
    for place in places_in(json.loads(text)):
        for value in [*ODD_VALUES, float("inf")]:
            put(values := json.loads(text), place, value)
            try:
                Manifest.from_dict(values)
            except ValueError as error:
                assert "config.json" in str(error)
                refusals += 1
    assert refusals > 200


def test_any_report_that_is_read_can_be_printed():
    text, printed = json.dumps(json.loads((HERE / "format_1" / "inc_config.json").read_text())["report"]), []
    for place in places_in(json.loads(text)):
        for value in ODD_VALUES:
            put(values := json.loads(text), place, value)
            try:
                report = Report.from_dict(values)
            except (KeyError, TypeError):
                continue
            printed.append(f"{report} {report.float_bytes / 1e6}")
    assert len(set(printed)) > 5


@pytest.mark.parametrize("way", ["../{name}", "{parent}/{name}", "inner/../../{name}"])
def test_an_index_that_points_outside_its_folder_is_refused(way, sharded):
    shard = min(sharded.glob("*.safetensors"))
    shard.rename(sharded.parent / shard.name)
    (sharded / "inner").mkdir()
    moved = way.format(name=shard.name, parent=sharded.parent.as_posix())
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace(shard.name, moved))
    for loader in (Decoder, AutoModelForCausalLM):
        with pytest.raises(ValueError, match="outside"):
            loader.from_pretrained(sharded)


def test_a_file_outside_the_folder_is_refused_even_if_transformers_hands_it_over(plain):
    reader = Reader(Manifest({}, {}), [str(plain / ".." / plain.name / "model.safetensors")])
    (model := tiny_model("llama")).name_or_path = str(HERE)
    with pytest.raises(ValueError, match="outside its folder"):
        reader.hide_weights(model)


@either_loader
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000.*at most 1,024"),
        ({"text_config": {"num_local_experts": 10**9}}, "num_local_experts .*at most 65,536"),
        ({"num_labels": 10**12}, "num_labels .*at most 1,000,000"),
        ({"head_dim": 2**40}, "asks for buffers"),
        ({"intermediate_size": 2**40, "num_hidden_layers": 5}, r"asks for [\d,]+ weights"),
        ({"architectures": 3}, "must be a list of names"),
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_before_memory_is_taken(changes, message, loader, plain):
    change_json(plain / "config.json", lambda config: config.update(changes))
    with pytest.raises(ValueError, match=message):
        loader.from_pretrained(plain)


@pytest.mark.parametrize("changes", [{"num_key_value_heads": 0}, {"vocab_size": -1}, {"pad_token_id": 999}], ids=str)
def test_a_config_that_builds_no_model_is_named(changes, plain, float_folder, tmp_path):
    floats = shutil.copytree(float_folder, tmp_path / "float")
    for folder, options in [(plain, {}), (floats, {}), (floats, {"quantization_config": inc.RtnConfig()})]:
        change_json(folder / "config.json", lambda config: config.update(changes))
        with pytest.raises(ValueError, match=r"No model can be built from the config\.json"):
            Decoder.from_pretrained(folder, **options)


@pytest.mark.parametrize("text", ['{"eos_token_id": 2', "[]", '{"pad_token_id": "0"}'])
def test_damaged_generation_settings_are_not_passed_over(text, plain):
    (plain / "generation_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"is damaged: .*generation_config\.json"):
        Decoder.from_pretrained(plain)


@either_loader
def test_a_misspelt_method_does_not_give_random_weights(loader, plain):
    change_json(plain / "config.json", lambda config: config["quantization_config"].update(quant_method="other"))
    with pytest.raises(ValueError, match="quant_method is 'other'"):
        loader.from_pretrained(plain)


@either_loader
def test_stored_biases_that_the_config_denies_are_not_dropped(loader, quantized, tmp_path):
    quantized(sizes={"attention_bias": True}).save_pretrained(tmp_path)
    change_json(tmp_path / "config.json", lambda config: config.update(attention_bias=False))
    with pytest.raises(ValueError, match=r"it stores .*k_proj\.bias"):
        loader.from_pretrained(tmp_path)


@pytest.mark.parametrize("value", [None, torch.full((32,), torch.nan), torch.ones(31), torch.ones(32).int()])
def test_a_batch_norm_needs_its_statistics(value, tmp_path):
    config = ResNetConfig(embedding_size=32, hidden_sizes=[64], depths=[1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    quantize_in_place(model, inc.PostTrainingQuantConfig(approach="dynamic")).save_pretrained(tmp_path)
    name = "resnet.embedder.embedder.normalization.running_var"
    change_tensors(tmp_path, lambda tensors: tensors.pop(name) if value is None else tensors.update({name: value}))
    with pytest.raises(ValueError, match=f"is damaged: .*{name}"):
        AutoModelForImageClassification.from_pretrained(tmp_path)
