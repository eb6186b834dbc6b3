import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from optimum.intel.neural_compressor import INCModel
from optimum.intel.neural_compressor.weight import Rounding
from tests.conversion.int8.kinds import matrix
from tests.tiny import tiny_model, token_ids

EARLY, PICKING = "encoder.layer.0.output.dense", "encoder.layer.1.intermediate.dense"
LATE, TABLE = "encoder.layer.1.output.dense", "embeddings.word_embeddings"
UNSEEN = token_ids(256, 32, seed=5)
INT8 = {"weight": {"dtype": "int8"}}


@torch.no_grad()
def with_sinks(by_position=False):
    """One neuron of the last MLP gives massive activations: to the tokens past a threshold, or to each first token."""
    model = tiny_model("bert", AutoModel, hidden_act="relu", hidden_size=256, intermediate_size=256)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.startswith("encoder") and weight.dim() == 2:  # With long tails, as trained weights have.
            weight *= 0.2 * torch.randn(weight.shape, generator=generator).mul(0.7).exp()
    layer, scores = model.get_submodule(PICKING), []
    if by_position:
        model.embeddings.position_embeddings.weight[0, 7] = 30
        layer.weight[5] = torch.eye(256)[7]
    with layer.register_forward_hook(lambda module, args, output: scores.append(output[..., 5] - module.bias[5])):
        model(token_ids(16, 32))
    scores = scores[0]
    threshold = (scores[:, 0].min() + scores[:, 1:].max()) / 2 if by_position else scores.quantile(0.9)
    layer.weight[5] *= 1e5
    layer.bias[5] = -1e5 * threshold
    return model


def with_head(auto_class, **options):
    model = tiny_model("bert", auto_class, hidden_act="relu", hidden_size=256, intermediate_size=256, **options)
    model.bert = with_sinks()
    return model


def float_layers(model):
    return [name for name in (TABLE, EARLY, PICKING, LATE) if matrix(model, name) is None]


@torch.no_grad()
def worst_cosine(model, exact):
    return torch.cosine_similarity(model(UNSEEN)[0], exact(UNSEEN)[0], dim=-1).min()


@pytest.mark.parametrize("approach", ["dynamic", "static"])
def test_the_layers_before_a_close_choice_of_sinks_stay_float(approach, quantize, rows, tmp_path, notices):
    exact = with_sinks()
    model = quantize(exact, rows if approach == "static" else None, approach=approach)
    assert float_layers(model) == [TABLE, EARLY, PICKING]
    assert "attention sinks" in str(model.quantization_report)
    assert sum("attention sinks" in notice for notice in notices()) == 1
    assert worst_cosine(INCModel.from_pretrained(tmp_path / "out"), exact) > 0.99


def test_a_user_may_ask_for_int8_all_the_same_which_ruins_some_tokens(quantize, notices):
    exact = with_sinks()
    model = quantize(exact, approach="dynamic", op_type_dict={"Linear": INT8})
    assert float_layers(model) == [] and not any("attention sinks" in notice for notice in notices())
    assert worst_cosine(model, exact) < 0.5


def test_asking_for_one_layer_leaves_the_others_float(quantize):
    assert float_layers(quantize(with_sinks(), approach="dynamic", op_name_dict={EARLY: INT8})) == [TABLE, PICKING]


def test_tuning_raises_only_the_layers_that_are_rounded(quantize):
    model = quantize(with_sinks(), eval_fn=lambda model: 1 - bool(matrix(model, LATE)), approach="dynamic")
    assert float_layers(model) == [TABLE, EARLY, PICKING, LATE] and matrix(model, "pooler.dense")


def test_a_classifier_of_tokens_is_spared_but_not_one_of_texts(quantize):
    assert matrix(quantize(with_head(AutoModelForTokenClassification), approach="dynamic").bert, EARLY) is None
    as_many_labels_as_tokens = with_head(AutoModelForSequenceClassification, num_labels=32)
    assert float_layers(quantize(as_many_labels_as_tokens, approach="dynamic").bert) == []


def test_sinks_that_stay_in_place_cost_no_speed(quantize):
    exact = with_sinks(by_position=True)
    model = quantize(exact, approach="dynamic")
    assert matrix(model, EARLY).rounding == Rounding.TOKEN and worst_cosine(model, exact) > 0.9
