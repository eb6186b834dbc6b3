"""RWKV's own code divides the weights of its later blocks in place, at its first run in eval mode."""

import pytest
import torch
from transformers import TrainingArguments

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCQuantizer,
    INCTrainer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    convert_to_quantized_model,
)
from tests.tiny import logits_of, relative_error, tiny_model, token_ids


def rwkv():
    return tiny_model("rwkv", attention_hidden_size=64, rescale_every=1)


@pytest.mark.parametrize(
    "config",
    [INCWeightQuantizationConfig(bits=8), PostTrainingQuantConfig(approach="dynamic")],
    ids=["weights", "int8"],
)
def test_it_is_quantized_saved_and_generates_and_the_float_model_stays_as_it_was(config, tmp_path):
    model, expected = rwkv(), logits_of(rwkv())
    INCQuantizer(model).quantize(config, tmp_path)
    loaded = INCModelForCausalLM.from_pretrained(tmp_path)
    assert 0 < relative_error(logits_of(loaded), expected) < 0.05 and torch.equal(logits_of(model), expected)
    assert loaded.generate(token_ids(1, 4), min_new_tokens=3, max_new_tokens=3).shape == (1, 7)
    assert "KL" in (tmp_path / "README.md").read_text()


def test_after_an_error_it_still_rescales_itself():
    with pytest.raises(ValueError, match="smallest"):
        convert_to_quantized_model(model := rwkv(), INCWeightQuantizationConfig(max_size=100))
    assert torch.equal(logits_of(model), logits_of(rwkv()))


def test_one_that_has_rescaled_itself_is_refused():
    logits_of(model := rwkv())
    with pytest.raises(ValueError, match="has rescaled its weights"):
        convert_to_quantized_model(model, INCWeightQuantizationConfig())


def test_float16_is_refused():
    with pytest.raises(ValueError, match="may overflow in float16"):
        convert_to_quantized_model(rwkv().half(), INCWeightQuantizationConfig())


def test_it_trains_for_quantization(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(2, 8)]
    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=0, use_cpu=True, save_strategy="no")
    trainer = INCTrainer(rwkv(), arguments, train_dataset=rows, quantization_config=INCWeightQuantizationConfig(bits=8))
    trainer.train()
    trainer.save_model()
    assert 0 < relative_error(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(rwkv())) < 0.05
