"""What scripts for optimum-intel 1.x do, and what docs/migration.md tells them."""

import importlib.util
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Seq2SeqTrainingArguments, TrainingArguments

from optimum.intel import neural_compressor as inc
from tests.manual.pages import ROOT
from tests.tiny import logits_of, tiny_model, token_ids


def rows_under(heading):
    """The names in each cell of the section's table."""
    section = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8").split(f"### {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")][2:]
    return [[re.findall(r"`([\w.]+)`", cell) for cell in line.split("|")[1:]] for line in lines]


@pytest.mark.parametrize(
    ("model_type", "auto_class", "loader"),
    [
        ("bert", AutoModelForMaskedLM, inc.INCModelForMaskedLM),
        ("gpt2", AutoModelForCausalLM, inc.INCModelForCausalLM),
    ],
)
@pytest.mark.usefixtures("general_path")
def test_after_pruning_and_aware_training_the_trainers_model_gives_the_saved_logits(
    model_type, auto_class, loader, tmp_path
):
    """Both models have dropout, and a layer whose inputs are no multiple of 64."""
    rows = [{"input_ids": row, "labels": row} for row in token_ids(8, 8)]
    args = TrainingArguments(tmp_path, num_train_epochs=2.0, per_device_train_batch_size=4, use_cpu=True)
    trainer = inc.INCTrainer(
        tiny_model(model_type, auto_class),
        args,
        train_dataset=rows,
        quantization_config=inc.QuantizationAwareTrainingConfig(),
        pruning_config=inc.WeightPruningConfig(end_step=args.num_train_epochs * 2, target_sparsity=0.5),
    )
    trainer.train()
    trainer.save_model()
    ids = token_ids(16, 4)
    gaps = (logits_of(trainer.model, ids) - logits_of(loader.from_pretrained(tmp_path), ids)).abs()
    assert gaps.median() < 1e-4  # A value on the edge between two codes may fall either way.
    assert trainer.get_model_sparsity() > 30


def test_switches_for_onnx_and_tracing_may_be_off(tmp_path):
    quantizer, config = inc.INCQuantizer(tiny_model("gpt2")), inc.PostTrainingQuantConfig(approach="dynamic")
    with pytest.raises(ValueError, match="save_onnx_model"):
        quantizer.quantize(config, tmp_path, save_onnx_model=True)
    quantizer.quantize(config, tmp_path, save_onnx_model=False)
    loaded = inc.INCModelForCausalLM.from_pretrained(tmp_path, export=False)
    assert torch.equal(logits_of(loaded), logits_of(quantizer._quantized_model))


def test_the_manual_lists_each_submodule_of_1_x():
    listed = {name for names, *_ in rows_under("Submodules that are gone") for name in names if name.startswith(".")}
    old = {".configuration", ".launcher", ".modeling_base", ".modeling_diffusion", ".neural_coder_adaptor"}
    assert listed == old | {".quantization", ".trainer", ".trainer_seq2seq", ".utils"}
    assert [name for name in listed if importlib.util.find_spec(name, inc.__name__)] == [".configuration"]


def test_the_attributes_that_the_manual_calls_gone_are_gone(tmp_path):
    model = tiny_model("gpt2")
    args = Seq2SeqTrainingArguments(tmp_path, use_cpu=True)
    owners = {"INCQuantizer": inc.INCQuantizer(model), "INCModel": inc.INCModel(model), "INCConfig": inc.INCConfig()}
    owners |= {"INCTrainer": inc.INCTrainer(model, args), "INCSeq2SeqTrainer": inc.INCSeq2SeqTrainer(model, args)}
    listed = [(owner, name) for (owner,), names, *_ in rows_under("Attributes that are gone") for name in names]
    assert {owner for owner, _ in listed} == owners.keys()
    assert not [(owner, name) for owner, name in listed if hasattr(owners[owner], name)]
