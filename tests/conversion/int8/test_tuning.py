import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import AccuracyCriterion, TuningCriterion
from optimum.intel.neural_compressor.weight import Rounding
from tests.conversion.int8.kinds import matrix
from tests.tiny import logits_of, relative_error

OUTLYING = "bert.encoder.layer.1.output.dense"
PLAIN = {"smooth_quant": False}


def float_layers(model):
    return [layer.name for layer in model.quantization_report.layers if layer.scheme == "float"]


def needing(name, *roundings):
    """An eval_fn that is content only if a layer has one of `roundings`, or is float."""
    return lambda model: float(not (found := matrix(model, name)) or found.rounding in roundings)


@pytest.mark.parametrize("options", [{}, {"quant_level": 0}, {"tuning_criterion": TuningCriterion("mse")}], ids=str)
def test_only_the_harmful_layer_is_left_float(options, with_outliers, quantize, tmp_path, capsys):
    exact = logits_of(with_outliers)

    def error(model):
        return relative_error(logits_of(model), exact)

    untuned = error(quantize(with_outliers, approach="dynamic"))
    criterion = AccuracyCriterion(higher_is_better=False, criterion="absolute", tolerable_loss=untuned / 3)
    model = quantize(with_outliers, eval_fn=error, approach="dynamic", accuracy_criterion=criterion, **options)
    assert float_layers(model) == [OUTLYING, "classifier"] and error(model) <= untuned / 3
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert error(loaded) == error(model)
    table = capsys.readouterr().out
    assert "fails" in table and "is kept" in table and loaded.quantization_report.trials == table.strip()


def test_the_first_trial_is_kept_if_it_passes(bert, rows, quantize):
    scores = iter([0.9, 0.895])
    model = quantize(bert, rows, eval_fn=lambda model: next(scores))
    assert torch.equal(logits_of(model), logits_of(quantize(bert, rows)))


def test_auto_tries_static_and_then_dynamic(bert, rows, quantize):
    model = quantize(bert, rows, needing(OUTLYING, Rounding.TOKEN), approach="auto")
    assert "Trial 2 is kept" in model.quantization_report.trials
    assert not model.inc_config.quantization["is_static"]


def test_every_step_within_int8_comes_before_float(bert, rows, quantize):
    model = quantize(bert, rows, needing(OUTLYING, Rounding.ONCE), recipes=PLAIN)
    assert matrix(model, OUTLYING).rounding == Rounding.ONCE and float_layers(model) == ["classifier"]


@pytest.mark.parametrize(
    ("criterion", "trials"),
    [(TuningCriterion(max_trials=3), "3"), (TuningCriterion(timeout=1e-9), "1"), (None, r"\d+")],
)
def test_if_no_trial_passes_nothing_is_saved(criterion, trials, bert, quantize, tmp_path):
    def only_float(model):
        return math.nan if any(hasattr(weight, "matrices") for weight in model.parameters()) else 1

    with pytest.raises(ValueError, match=f"None of {trials} trials is accurate enough"):
        quantize(bert, eval_fn=only_float, approach="dynamic", tuning_criterion=criterion)
    assert not any(tmp_path.iterdir())


def test_an_eval_fn_must_give_a_number(bert, quantize):
    with pytest.raises(TypeError, match="must return one number"):
        quantize(bert, eval_fn=lambda model: {"accuracy": 1}, approach="dynamic")
