import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from optimum.intel.neural_compressor import PostTrainingQuantConfig, convert_to_quantized_model
from tests.tiny import tiny_model, token_ids


def test_transformers_own_trainer_evaluates_an_int8_model_on_the_native_path(tmp_path, notices):
    model = tiny_model("bert", AutoModelForSequenceClassification)
    convert_to_quantized_model(model, PostTrainingQuantConfig(approach="dynamic"))
    ids, labels = token_ids(rows=8), torch.arange(8) % 2
    rows = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=4, use_cpu=True, report_to=[])
    metrics = Trainer(model, arguments, eval_dataset=rows).evaluate()
    with torch.no_grad():
        assert metrics["eval_loss"] == pytest.approx(float(model(ids, labels=labels).loss), rel=1e-4)
    assert notices() == []
