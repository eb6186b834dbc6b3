import pytest
import torch
from torch import nn
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from optimum.intel.neural_compressor import (
    AccuracyCriterion,
    INCModelForCausalLM,
    INCModelForSequenceClassification,
    INCQuantizer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.conversion.pipeline import convert
from optimum.intel.neural_compressor.weight import Rounding
from tests.conversion.int8.kinds import matrix, noise
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

FIRST, OUTLYING = "bert.encoder.layer.0", "bert.encoder.layer.1.output.dense"
PLAIN = {"smooth_quant": False}
FLOAT = {"weight": {"dtype": ["fp32"]}, "activation": {"dtype": ["fp32"]}}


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


@pytest.mark.parametrize("loader", [INCModelForSequenceClassification, AutoModelForSequenceClassification])
def test_dynamic_works_while_loading(loader, bert, quantize, tmp_path):
    bert.save_pretrained(tmp_path / "float")
    model = loader.from_pretrained(tmp_path / "float", quantization_config=PostTrainingQuantConfig(approach="dynamic"))
    model.save_pretrained(tmp_path / "saved")
    expected = logits_of(quantize(bert, approach="dynamic"))
    assert torch.equal(logits_of(loader.from_pretrained(tmp_path / "saved")), expected)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_dynamic_on_a_causal_model_is_its_8_bit_weights(model_type):
    configs = PostTrainingQuantConfig(approach="dynamic"), INCWeightQuantizationConfig(bits=8, sym=True)
    assert torch.equal(*(logits_of(convert_to_quantized_model(tiny_model(model_type), config)) for config in configs))


def test_a_smoothed_causal_model_generates_and_its_head_stays_dynamic(rows, quantize, tmp_path):
    model = quantize(tiny_model("llama"), rows, recipes={"smooth_quant": True})
    assert matrix(model, "lm_head").rounding == Rounding.ONCE
    query, key = (matrix(model, f"model.layers.0.self_attn.{name}_proj") for name in "qk")
    assert query.input_scales == key.input_scales and query.input_scales.multipliers is not None
    assert relative_error(logits_of(model), logits_of(tiny_model("llama"))) < 0.1
    loaded = INCModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(*(each.generate(token_ids(1, 4), max_new_tokens=4) for each in (model, loaded)))


def test_auto_is_static_only_with_data(bert, rows, quantize):
    found = [matrix(quantize(bert, data, approach="auto"), f"{FIRST}.output.dense").rounding for data in (rows, None)]
    assert found == [Rounding.STATIC, Rounding.TOKEN]


def test_outliers_move_a_layer_to_finer_rounding(with_outliers, quantize):
    model = quantize(with_outliers, approach="dynamic")
    assert matrix(model, OUTLYING).rounding == Rounding.ONCE
    assert matrix(model, f"{FIRST}.output.dense").rounding == Rounding.TOKEN
    assert "outliers" in str(model.quantization_report)


@pytest.mark.parametrize("alpha", [0.5, [0.0, 0.5], "auto"], ids=str)
def test_smoothing_keeps_a_layer_with_outliers_static(alpha, with_outliers, rows, quantize):
    assert matrix(quantize(with_outliers, rows, recipes=PLAIN), OUTLYING).rounding != Rounding.STATIC
    model = quantize(with_outliers, rows, recipes={"smooth_quant": True, "smooth_quant_args": {"alpha": alpha}})
    layer = matrix(model, OUTLYING)
    assert layer.rounding == Rounding.STATIC and layer.input_scales.multipliers[5] < 0.1
    assert relative_error(logits_of(model), logits_of(with_outliers)) < 0.05


@pytest.mark.parametrize("smooth", [False, True])
def test_an_observer_narrows_the_range(smooth, all_static):
    def scale(observer):
        model, data = nn.Sequential(nn.Linear(64, 32)), noise(4000, 64)
        data[0, 0] = 8
        rule = {"Linear": {"activation": {"algorithm": [observer]}}}
        recipes = {"smooth_quant": True, "smooth_quant_args": {"alpha": 0.0}} if smooth else PLAIN
        nn.init.constant_(model[0].weight, 0.1)
        convert(model, PostTrainingQuantConfig(op_type_dict=rule, recipes=recipes).resolve(), lambda m: m(data))
        return matrix(model, "0").input_scales.scale

    assert max(scale("percentile"), scale("kl")) < 0.8 * scale("minmax")


def test_rules_by_type_and_by_name_take_effect(bert, rows, quantize):
    names = {
        rf"{FIRST}\.attention\.self\.key": FLOAT,
        f"{FIRST}.output.dense": {"weight": {"scheme": "asym"}, "activation": {"algorithm": "placeholder"}},
        f"{FIRST}.intermediate.dense": {"weight": {"granularity": "per_tensor"}, "activation": {"scheme": "sym"}},
        "bert.pooler.dense": {"weight": {"dtype": "int8"}, "activation": {"dtype": "fp32"}},
        "classifier": {"weight": {"dtype": "int8"}},
        ".*LayerNorm": FLOAT,
    }
    model = quantize(bert, rows, op_type_dict={"Embedding": FLOAT, "Conv2d": FLOAT}, op_name_dict=names)
    assert not matrix(model, "bert.embeddings.word_embeddings") and not matrix(model, f"{FIRST}.attention.self.key")
    assert matrix(model, f"{FIRST}.attention.self.value") and matrix(model, "classifier")
    down, up = matrix(model, f"{FIRST}.output.dense"), matrix(model, f"{FIRST}.intermediate.dense")
    assert down.rounding == Rounding.TOKEN and not down.scheme.symmetric
    assert len(up.unpack().scales.unique()) == 1 and up.input_scales.zero_point == 0
    assert matrix(model, "bert.pooler.dense").rounding == Rounding.NONE
    assert relative_error(logits_of(model), logits_of(bert)) < 0.05


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.unused = nn.Conv2d(32, 32, 3, padding=1), nn.Linear(32, 32)
        self.attention = nn.MultiheadAttention(32, 2)

    def forward(self, x):
        x = self.convolution(x).flatten(2).mT
        return self.attention(x, x, x)[0]


@torch.no_grad()
def test_any_module_is_quantized_and_what_calibration_misses_is_dynamic():
    module, x = Branching().eval(), noise(2, 32, 6, 6)
    exact = module(x)
    report = convert(module, PostTrainingQuantConfig().resolve(), lambda module: module(x))
    assert [matrix(module, name).rounding for name in ("convolution", "unused")] == [Rounding.STATIC, Rounding.TOKEN]
    assert "unused: 8 bits, one group a row, symmetric, dynamic inputs, by rtn (calibration never" in str(report)
    assert 0 < relative_error(module(x), exact) < 0.05


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x += self.first(x) + 10
        return self.second(x)


def test_a_tensor_that_is_changed_in_place_is_observed_anew(all_static):
    convert(module := Accumulating(), PostTrainingQuantConfig(recipes=PLAIN).resolve(), lambda m: m(noise(9, 32)))
    assert matrix(module, "second").input_scales.scale > 1.5 * matrix(module, "first").input_scales.scale


def test_a_layer_whose_range_calibration_cannot_pin_down_is_dynamic():
    def rounding(*spreads):
        module, spec = nn.Sequential(nn.Linear(64, 32)), PostTrainingQuantConfig().resolve()
        convert(module, spec, lambda module: [module(noise(85, 64, seed=i) * x) for i, x in enumerate(spreads)])
        return matrix(module, "0").rounding

    assert (rounding(1, 1, 1, 1), rounding(1, 1, 1, 3)) == (Rounding.STATIC, Rounding.TOKEN)


def test_a_decoder_without_targets_is_calibrated_on_what_it_writes(rows, quantize):
    model = quantize(tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0), rows[:2])
    assert matrix(model, "decoder.block.1.layer.1.EncDecAttention.o").rounding == Rounding.STATIC


def test_an_error_in_calibration_leaves_the_module_as_it_was():
    module = Branching()
    before = dict(module.named_parameters())
    with pytest.raises(ValueError, match="convolution was given NaN"):
        convert(module, PostTrainingQuantConfig().resolve(), lambda module: module(noise(1, 32, 4, 4) / 0))
    assert all(before[name] is parameter for name, parameter in module.named_parameters()) and module.training


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Static quantization needs data"),
        ({"approach": "dynamic", "recipes": {"smooth_quant": True}}, "smooth_quant needs data"),
        ({"approach": "dynamic", "accuracy_criterion": AccuracyCriterion(tolerable_loss=0.1)}, "an eval_fn"),
        ({"approach": "dynamic", "op_name_dict": {"decoder.*": FLOAT}}, r"'decoder.\*'\] matches no layer"),
        ({"approach": "dynamic", "op_name_dict": {FIRST: FLOAT}}, "holds layers"),
        ({"approach": "dynamic", "op_type_dict": {"LSTM": {"weight": {"dtype": "int8"}}}}, "LSTM"),
        ({"approach": "dynamic", "op_type_dict": {".*": FLOAT}}, "no layer left"),
        ({"calibration_fn": lambda model: None}, "Calibration ran no layer"),
        ({"calibration_fn": pytest.fail, "dataset": [{"input_ids": [3]}]}, "not both"),
        ({"calibration_fn": pytest.fail, "calibration_sampling_size": 8}, "calibration_sampling_size"),
    ],
)
def test_a_request_that_cannot_be_met_is_named_and_saves_nothing(options, words, bert, quantize, tmp_path):
    with pytest.raises(ValueError, match=words):
        quantize(bert, **options)
    assert not any(tmp_path.iterdir())


def test_a_task_that_the_model_lacks_is_refused(bert):
    assert INCQuantizer(bert, task="text-classification").task == "text-classification"
    with pytest.raises(ValueError, match=r"'question-answering' .* use 'text-classification'"):
        INCQuantizer(bert, task="question-answering")
