import json

import pytest

from optimum.intel.neural_compressor import INCWeightQuantizationConfig
from optimum.intel.neural_compressor.algorithms.autoround import AutoRoundOptions
from optimum.intel.neural_compressor.algorithms.hqq import HqqOptions
from optimum.intel.neural_compressor.configuration.weight_spec import AwqOptions, Method, TeqOptions


@pytest.mark.parametrize(
    ("method", "given", "options"),
    [
        ("AWQ", {"auto_scale": False}, AwqOptions(scale=False)),
        ("teq", {"iters": 3, "lr": 0.5}, TeqOptions(3, 0.5)),
        ("hqq", {"iters": 3}, HqqOptions(3)),
        ("auto-round", {"iters": 3, "lr": 0.5}, AutoRoundOptions(3, 0.5)),
        ("auto_round", {"minmax_lr": 0.1, "gradient_accumulate_steps": 2}, AutoRoundOptions(200, None, 0.1, 2)),
        ("best", {}, None),
    ],
)
def test_a_method_gets_its_options(method, given, options):
    assert INCWeightQuantizationConfig(quant_method=method, **given).resolve().options == options


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("gptq", {"auto_clip": True}),
        ("awq", {"iters": 5}),
        ("awq", {"auto_scale": False, "auto_clip": False}),
        ("teq", {"minmax_lr": 0.1}),
        ("teq", {"lr": float("nan")}),
        ("hqq", {"dataset": "a.txt"}),
        ("autoround", {"iters": 0}),
        ("autoround", {"lr": 0}),
        ("best", {"desc_act": True}),
        ("best", {"use_mse_search": False}),
        ("best", {"use_layer_wise": True}),
    ],
    ids=str,
)
def test_an_option_that_a_method_cannot_use_is_refused_by_name(method, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        INCWeightQuantizationConfig(quant_method=method, **option)


@pytest.mark.parametrize("budget", [{}, {"max_size": "9MB"}, {"max_size": "9MB", "embedding_bits": 4}], ids=str)
@pytest.mark.parametrize("method", Method)
def test_every_method_survives_json(method, budget):
    config = INCWeightQuantizationConfig(quant_method=method, **budget)
    assert INCWeightQuantizationConfig(**json.loads(config.to_json_string())).resolve() == config.resolve()


def test_defaults_follow_a_method_that_is_set_later():
    config = INCWeightQuantizationConfig(quant_method="gptq")
    config.quant_method = "teq"
    assert (config.desc_act, config.iters, config.resolve().options) == (None, 100, TeqOptions())
