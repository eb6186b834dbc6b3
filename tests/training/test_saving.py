import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import (
    DistillationConfig,
    INCModelForSequenceClassification,
    INCQuantizer,
    QuantizationAwareTrainingConfig,
    RtnConfig,
    WeightPruningConfig,
)
from tests.damage import zero_the_tail
from tests.interruptions import states_during
from tests.tiny import logits_of
from tests.training.runs import AfterEachStep, classifier, make_trainer, teacher_like, trained

load = INCModelForSequenceClassification.from_pretrained
ONE_STEP = {"max_steps": 1}
KINDS = {
    "plain": {},
    "pruned": {"pruning_config": WeightPruningConfig(pruning_type="magnitude", target_sparsity=0.5)},
    "int8": {"quantization_config": QuantizationAwareTrainingConfig()},
}


@pytest.fixture(params=KINDS)
def trainer(request, tmp_path):
    return trained(tmp_path / "checkpoints", args=ONE_STEP, **KINDS[request.param])


@pytest.fixture
def pruned(tmp_path):
    trained(tmp_path / "checkpoints", args=ONE_STEP, **KINDS["pruned"]).save_model(tmp_path / "pruned")
    return tmp_path / "pruned"


def test_only_the_weights_that_would_be_loaded_are_removed(trainer, tmp_path):
    classifier().save_pretrained(out := tmp_path / "out", max_shard_size="100KB")
    mine = {"model_best.safetensors", "model-v1-backup.safetensors", "pytorch_model_3.bin", "pytorch_model.bin.bak"}
    for name in mine:
        (out / name).write_text("mine")
    trainer.save_model(out)
    assert {name for name in os.listdir(out) if "model" in name} == {"model.safetensors", *mine}


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(trainer, tmp_path):
    (old := teacher_like(classifier(num_labels=3))).save_pretrained(out := tmp_path / "run" / "out")
    states = states_during(lambda: trainer.save_model(out), out.parent, tmp_path)
    expected = {3: logits_of(old), 2: logits_of(load(out))}
    for state in states[::3]:
        loaded = load(state / "out")
        assert torch.equal(logits_of(loaded), expected[loaded.config.num_labels])


def test_a_model_is_not_saved_under_an_adapter(trainer, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        trainer.save_model(tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_a_plain_model_does_not_inherit_the_summary_of_the_one_it_replaces(pruned, tmp_path):
    trained(tmp_path / "checkpoints", args=ONE_STEP).save_model(pruned)
    assert not (pruned / "inc_config.json").exists()


def test_a_trained_float_model_is_not_replaced_by_its_quantized_one(pruned):
    before = (pruned / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="did not quantize"):
        INCQuantizer(load(pruned)).quantize(RtnConfig(), pruned)
    with pytest.raises(FileExistsError, match="did not quantize"):
        load(pruned, quantization_config=RtnConfig()).save_pretrained(pruned)
    assert (pruned / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("role", ["model", "teacher"])
def test_the_folder_of_an_input_is_no_output(role, tmp_path):
    classifier().save_pretrained(source := tmp_path / "source")
    models = {"model": classifier(), "teacher": classifier(), role: load(source)}
    config = DistillationConfig(models["teacher"])
    with pytest.raises(ValueError, match=f"where the {role} was loaded from"):
        trained(source, models["model"], args=ONE_STEP, distillation_config=config)
    trainer = trained(tmp_path / "out", models["model"], args=ONE_STEP, distillation_config=config)
    with pytest.raises(ValueError, match=f"where the {role} was loaded from"):
        trainer.save_model(source)


@pytest.mark.parametrize("name", ["absolute", "relative"])
def test_a_local_teacher_is_not_named(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier().save_pretrained(path := tmp_path / "client/secret" if name == "absolute" else "client/secret")
    config = DistillationConfig(AutoModelForSequenceClassification.from_pretrained(path))
    monkeypatch.chdir("client")
    trained(tmp_path / "out", args=ONE_STEP, distillation_config=config).save_model()
    assert not [path.name for path in (tmp_path / "out").iterdir() if b"secret" in path.read_bytes()]


def test_a_teacher_from_the_hub_is_named(hub, tmp_path):
    classifier().save_pretrained(tmp_path / "teacher")
    hub.files["org/teacher", "main"] = {path.name: path.read_bytes() for path in (tmp_path / "teacher").iterdir()}
    trained(tmp_path / "out", args=ONE_STEP, distillation_config=DistillationConfig(load("org/teacher"))).save_model()
    facts = json.loads((tmp_path / "out" / "inc_config.json").read_text())
    assert facts["distillation"]["teacher_model_name_or_path"] == "org/teacher"


@pytest.mark.parametrize("config", [None, RtnConfig()])
def test_a_float_model_has_checksums_too(config, pruned):
    zero_the_tail(pruned / "model.safetensors")
    with pytest.raises(ValueError, match="does not match its checksum"):
        load(pruned, quantization_config=config)


def test_two_runs_do_not_share_a_folder_of_checkpoints(tmp_path):
    def start_another(model):
        with ThreadPoolExecutor() as pool:
            return pool.submit(second.train).exception()

    first, second = (make_trainer(tmp_path, args=ONE_STEP | {"save_strategy": "epoch"}) for _ in range(2))
    first.add_callback(watch := AfterEachStep(start_another))
    first.train()
    assert [type(error) for error in watch.values] == [BlockingIOError]
