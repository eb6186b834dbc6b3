import datasets
import pytest
from transformers import AutoModelForSequenceClassification, TrainingArguments

from optimum.intel.neural_compressor import INCTrainer
from tests.tiny import tiny_model


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_columns_that_the_model_does_not_take_are_named(kind, notices, tmp_path):
    rows = kind([{"input_ids": [3, 4], "label": 0, "weight": 2.0}] * 2)
    model = tiny_model("bert", AutoModelForSequenceClassification, num_hidden_layers=1)
    trainer = INCTrainer(model, TrainingArguments(tmp_path, max_steps=2, use_cpu=True), None, rows, rows)
    trainer.train()
    trainer.evaluate()
    assert notices() == [
        f"optimum-inc: {stage} does not use 'weight', only 'input_ids', 'label'."
        for stage in ("training", "evaluation")
    ]
