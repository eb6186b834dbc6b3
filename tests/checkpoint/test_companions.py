import json

import pytest
import torch

from optimum.intel.neural_compressor import INCModel, PostTrainingQuantConfig
from optimum.intel.neural_compressor.checkpoint.companions import copy_companions
from optimum.intel.neural_compressor.model_files import Source
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.tiny_tasks import save_task_model

SENTENCES = ["the film is very good", "anna wrote it in paris and it was not a bad film"]


def test_sentence_transformers_treats_a_quantized_folder_as_the_float_one(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(save_task_model("", tmp_path / "bert")), max_seq_length=8)
    steps = [encoder, modules.Pooling(64, "cls"), modules.Dense(64, 24), modules.Normalize()]
    original = library.SentenceTransformer(modules=steps, prompts={"query": "who "}, device="cpu")
    original.save(str(tmp_path / "float"), create_model_card=False)
    config = PostTrainingQuantConfig(approach="dynamic")
    INCModel.from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(tmp_path / "int8")
    INCModel.from_pretrained(tmp_path / "int8").save_pretrained(tmp_path / "int8")

    model = library.SentenceTransformer(str(tmp_path / "int8"), device="cpu")
    assert any(isinstance(weight, MatrixTensor) for weight in model.parameters()) and model.max_seq_length == 8
    ours, theirs = (each.encode(SENTENCES, prompt_name="query", convert_to_tensor=True) for each in (model, original))
    assert ours.shape == (2, 24) and torch.allclose(ours, theirs, atol=0.02)


def test_sentence_transformers_saves_a_model_that_it_quantized_with_its_own_settings(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    source = str(save_task_model("", tmp_path / "bert"))
    library.SentenceTransformer(source, device="cpu").save(str(tmp_path / "float"), create_model_card=False)
    options = {"quantization_config": PostTrainingQuantConfig(approach="dynamic")}
    model = library.SentenceTransformer(str(tmp_path / "float"), device="cpu", model_kwargs=options)
    for prompt in ("who ", "the film "):
        model.prompts = {"query": prompt}
        model.save(str(tmp_path / "int8"), create_model_card=False)
        loaded = library.SentenceTransformer(str(tmp_path / "int8"), device="cpu")
        assert any(isinstance(weight, MatrixTensor) for weight in loaded.parameters())
        assert loaded.prompts["query"] == prompt
        assert torch.equal(*(each.encode(SENTENCES, convert_to_tensor=True) for each in (loaded, model)))


def test_what_is_already_saved_stays(tmp_path):
    for name in ("source", "staged"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "preprocessor_config.json").write_text(name)
    copy_companions(Source(str(tmp_path / "source")), tmp_path / "staged")
    assert (tmp_path / "staged" / "preprocessor_config.json").read_text() == "staged"


@pytest.mark.parametrize("modules", [[{"path": "../other"}], [{}], 3], ids=str)
def test_a_damaged_list_of_modules_is_reported_and_nothing_outside_is_copied(modules, tmp_path, notices):
    for name in ("source", "other", "new/staged"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "other" / "config.json").write_text("{}")
    (tmp_path / "source" / "modules.json").write_text(json.dumps(modules))
    copy_companions(Source(str(tmp_path / "source")), tmp_path / "new" / "staged")
    assert list((tmp_path / "new").rglob("*.json")) == [] and "modules.json is damaged" in notices()[0]
