import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def evaluate(inc, float_folder):
    return lambda *flags: inc("evaluate", *flags, "--reference", float_folder, "--num-samples", 2, "--seq-len", 32)


def test_evaluate_finds_error_only_in_the_quantized_model(inc, int4_folder, float_folder):
    flags = ("--reference", float_folder, "--num-samples", 2, "--seq-len", 32, "--json")
    same, other = (json.loads(inc("evaluate", "-m", model, *flags).out) for model in (float_folder, int4_folder))
    assert same["kl"] == 0 and same["top1_agreement"] == 1
    assert 0 < other["kl"] < 0.2 and other["reference_perplexity"] == same["perplexity"]


def test_evaluate_reads_a_file(inc, int4_folder, float_folder):
    Path("notes.txt").write_text("The river rose. " * 6 + "It fell.")
    result = inc("evaluate", "-m", int4_folder, "--reference", float_folder, "--dataset", "notes.txt")
    ids = tiny_tokenizer()(Path("notes.txt").read_text(), return_tensors="pt").input_ids[0]
    models = map(INCModelForCausalLM.from_pretrained, (int4_folder, float_folder))
    assert result.out.startswith(f"On notes.txt: {measure_divergence(*models, [ids])}")


def test_evaluate_refuses_a_reference_that_is_quantized_or_another_model(inc, int4_folder):
    assert "already quantized" in inc("evaluate", "-m", int4_folder, "--reference", int4_folder).error
    for vocabulary in (100, 1000):
        tiny_model("llama", vocab_size=vocabulary).save_pretrained("other")
        assert "another model" in inc("evaluate", "-m", int4_folder, "--reference", "other", "--seq-len", 8).error


def test_the_text_names_the_ten_costliest_of_the_layers_in_the_json(evaluate, int4_folder):
    layers = json.loads(evaluate("-m", int4_folder, "--json").out)["layers"]
    lines = evaluate("-m", int4_folder).out.splitlines()[3:]
    assert len(layers) == 15 and len(lines) == 10
    for line, layer in zip(lines, sorted(layers, key=lambda layer: -layer["kl"]), strict=False):
        assert f"{layer['share']:.1%}" in line and layer["name"] in line and layer["scheme"].startswith("4 bits")
        assert line.endswith(layer["scheme"])


def test_several_models_are_measured_as_each_is_alone_and_drawn(evaluate, int4_folder, float_folder):
    quantized, plain = json.loads(evaluate("-m", int4_folder, float_folder, "--json", "--plot", "a/b").out)["models"]
    assert quantized == json.loads(evaluate("-m", int4_folder, "--json").out)
    assert quantized["weight_bytes"] == os.path.getsize(int4_folder / "model.safetensors") and plain["layers"] == []
    assert sorted(os.listdir("a/b")) == ["error-against-size.png", "error-by-layer.png"]
    assert all(imread(path).std() > 0 for path in Path("a/b").iterdir())
    text = evaluate("-m", int4_folder, "-m", float_folder).out
    assert f"{int4_folder}, " in text and f"{float_folder}, " in text


def test_a_plot_that_cannot_be_written_is_refused_before_any_model_is_read(evaluate, monkeypatch):
    Path("file").touch()
    Path("taken/error-by-layer.png").mkdir(parents=True)
    for folder in ("file", "file/inside", "taken"):
        assert f"--plot {folder} can't be written" in evaluate("-m", "taken", "--plot", folder).error
    assert "--plot is empty" in evaluate("-m", "taken", "--plot", "").error
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in evaluate("-m", "taken", "--plot", "new").error


def test_a_damaged_second_model_stops_the_command_and_leaves_no_folder(evaluate, int4_folder):
    shutil.copytree(int4_folder, "cut")
    os.truncate("cut/model.safetensors", 5000)
    assert "cut is damaged" in evaluate("-m", int4_folder, "cut", "--plot", "new").error
    assert os.listdir() == ["cut"]
