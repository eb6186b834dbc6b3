import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import INCQuantizer, PostTrainingQuantConfig
from optimum.intel.neural_compressor.conversion.int8.choice import TOLERANCES
from optimum.intel.neural_compressor.weight import Rounding
from tests.tiny import tiny_model, token_ids


@pytest.fixture
def all_static(monkeypatch):
    """Layers stay static, however little the data says of their ranges."""
    monkeypatch.setitem(TOLERANCES, Rounding.STATIC, 2)


@pytest.fixture
def bert():
    return tiny_model("bert", AutoModelForSequenceClassification)


@pytest.fixture
def rows():
    return [{"input_ids": ids.tolist(), "label": 1, "sentence": "unused"} for ids in token_ids(12, seed=1)]


@pytest.fixture
def quantize(tmp_path):
    """Through INCQuantizer, into tmp_path / "out". Keywords are the config's, unless the quantizer takes them."""

    def run(model, dataset=None, eval_fn=None, calibration_fn=None, arguments=None, **options):
        quantizer = INCQuantizer.from_pretrained(model, eval_fn=eval_fn, calibration_fn=calibration_fn)
        quantizer.quantize(PostTrainingQuantConfig(**options), tmp_path / "out", dataset, **arguments or {})
        return quantizer._quantized_model

    return run


@pytest.fixture
def with_outliers():
    """One input of the last MLP's second layer is 300 times the others, which its weights make up for."""
    model = tiny_model("bert", AutoModelForSequenceClassification, hidden_act="relu", intermediate_size=320)
    layer = model.bert.encoder.layer[1]
    with torch.no_grad():
        layer.intermediate.dense.bias[5] = 3
        layer.intermediate.dense.weight[5] *= 300
        layer.intermediate.dense.bias[5] *= 300
        layer.output.dense.weight[:, 5] /= 300
    return model
