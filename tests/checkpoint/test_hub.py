import pytest
import torch
from huggingface_hub import ModelCard

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig
from tests.tiny import logits_of

load = INCModelForCausalLM.from_pretrained


def test_a_pushed_model_loads_by_the_line_in_its_card(hub, model):
    model.push_to_hub("small", token="hf_secret", private=True, tags=["mine"], commit_message="Hello")
    exec(hub.text("me/small").split("```")[1].removeprefix("python"), names := {})
    assert torch.equal(logits_of(names["model"]), logits_of(model))
    assert ModelCard(hub.text("me/small")).data.tags == ["optimum-inc", "mine"]
    assert [(commit["summary"], commit["token"]) for commit in hub.commits] == [("Hello", "Bearer hf_secret")]
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    assert not any(b"hf_secret" in content for content in hub.files["me/small", "main"].values())


def test_saving_pushes_what_was_saved_and_no_other_file(hub, model, folder):
    (folder / ".env").write_text("mine")
    model.save_pretrained(folder, push_to_hub=True, revision="next")
    assert hub.files["me/saved", "next"].keys() == {path.name for path in folder.iterdir()} - {".env"}
    assert not hub.files["me/saved", "main"]


def test_pushing_again_keeps_the_text_on_the_hub_and_leaves_no_old_weights(hub, model):
    hub.files["org/small", "main"]["README.md"] = (mine := "---\nlicense: mit\n---\n# Mine\n").encode()
    model.push_to_hub("org/small")
    model.push_to_hub("org/small", max_shard_size="20KB")
    assert hub.text("org/small").startswith(mine) and hub.text("org/small").count("### Recipe") == 1
    assert "model.safetensors" not in hub.files["org/small", "main"]


def test_pushing_removes_the_weights_that_would_be_loaded_and_no_others(hub, model):
    mine = dict.fromkeys(("model_best.safetensors", "model-v1.safetensors", "pytorch_model.bin.bak"), b"mine")
    hub.files["org/small", "main"] |= mine
    model.push_to_hub("org/small", max_shard_size="20KB")
    model.push_to_hub("org/small")
    weights = {name for name in hub.files["org/small", "main"] if "model" in name}
    assert weights == {"model.safetensors", *mine}


def test_a_model_is_not_pushed_under_an_adapter(hub, model):
    hub.files["org/small", "main"]["adapter_config.json"] = b"{}"
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.push_to_hub("org/small")
    assert not hub.commits


def test_the_name_and_licence_of_a_hub_model_last_through_saving_and_loading(hub, float_folder, tmp_path):
    hub.files["org/base", "main"] = {path.name: path.read_bytes() for path in float_folder.iterdir()}
    hub.files["org/base", "main"]["README.md"] = b"---\nlicense: apache-2.0\nbase_model: org/older\n---\n"
    load("org/base", quantization_config=INCWeightQuantizationConfig()).push_to_hub("org/small")
    load("org/small").save_pretrained(tmp_path / "first")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    data = ModelCard.load(tmp_path / "second" / "README.md").data
    assert (data.base_model, data.license, data.base_model_relation) == ("org/base", "apache-2.0", "quantized")


def test_an_unknown_option_is_refused_before_a_repository_is_made(hub, model, tmp_path):
    with pytest.raises(TypeError, match="variant"):
        model.push_to_hub("small", variant="a")
    with pytest.raises(ValueError, match="variant"):
        model.save_pretrained(tmp_path, push_to_hub=True, variant="a")
    assert not hub.created
