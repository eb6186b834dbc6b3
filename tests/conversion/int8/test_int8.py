import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import PostTrainingQuantConfig
from optimum.intel.neural_compressor.weight import Rounding
from tests.tiny import logits_of, relative_error


@pytest.mark.parametrize(("approach", "rounding"), [("dynamic", Rounding.TOKEN), ("static", Rounding.STATIC)])
def test_a_model_is_close_to_float_and_the_same_after_loading(approach, rounding, bert, rows, quantize, tmp_path):
    exact = logits_of(bert)
    model = quantize(bert, rows if approach == "static" else None, approach=approach)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert 0 < relative_error(logits_of(model), exact) < 0.05
    assert torch.equal(logits_of(loaded), logits_of(model)) and torch.equal(logits_of(bert), exact)
    assert loaded.bert.encoder.layer[0].output.dense.weight.matrices[0].rounding == rounding
    assert loaded.quantization_config == PostTrainingQuantConfig(approach=approach)
    assert loaded.inc_config.quantization["is_static"] == (approach == "static")
    assert loaded.inc_config.quantization["dataset_num_samples"] == (12 if approach == "static" else None)
