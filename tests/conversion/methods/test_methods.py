import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.conversion.methods.best import tuning
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("general_path")
TEXT = {"dataset": token_ids(8, 32).tolist(), "seq_len": 32}
SCALING = {"gptq": {}, "awq": {}, "teq": {"iters": 12, "lr": 0.15}, "best": {}}


@torch.no_grad()
def with_outliers(model_type):
    """A few large inputs to each layer, as trained models have."""
    model = tiny_model(model_type)
    for name, parameter in model.named_parameters():
        if any(norm in name for norm in ("input_layernorm.w", "ln_1.w", "post_attention_layernorm.w", "ln_2.w")):
            parameter *= 0.5
            parameter[::16] = 4
    return model


def quantize(model, method, **options):
    text = {} if method == "rtn" else TEXT | SCALING.get(method, {})
    return convert_to_quantized_model(model, INCWeightQuantizationConfig(quant_method=method, **text | options))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "mixtral"])
@pytest.mark.parametrize("method", SCALING)
@pytest.mark.slow
def test_a_method_beats_rounding_to_nearest_on_new_text_and_is_saved_whole(method, model_type, tmp_path):
    ids = token_ids(8, 32, seed=1)
    expected = logits_of(with_outliers(model_type), ids)
    model, rounded = (quantize(with_outliers(model_type), each) for each in (method, "rtn"))
    assert relative_error(logits_of(model, ids), expected) < 0.97 * relative_error(logits_of(rounded, ids), expected)
    assert method in {layer.method for layer in model.quantization_report.layers}
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(model))


@pytest.mark.parametrize("method", SCALING)
@torch.no_grad()
def test_dead_and_huge_channels_give_no_nan(method):
    model = tiny_model("llama", num_hidden_layers=1)
    block = model.model.layers[0]
    block.input_layernorm.weight[:3] = torch.tensor([0, 1e-20, 300])
    block.mlp.up_proj.weight[5] = block.mlp.down_proj.weight[:, 7] = block.self_attn.k_proj.weight[:] = 0
    expected = logits_of(model)
    models = (quantize(copy.deepcopy(model), each, bits=8, compute_dtype="fp32") for each in (method, "rtn"))
    ours, rounded = (relative_error(logits_of(each), expected) for each in models)
    assert ours < 1.2 * rounded


@pytest.mark.parametrize("method", SCALING)
def test_the_float_weights_are_never_changed(method):
    model = tiny_model("qwen2", num_hidden_layers=1)
    parameters = list(model.parameters())
    quantize(model, method)
    for ours, fresh in zip(parameters, tiny_model("qwen2", num_hidden_layers=1).parameters(), strict=True):
        assert torch.equal(ours, fresh) and ours.requires_grad and ours.grad is None
    assert all(parameter.is_leaf for parameter in model.parameters())


def test_a_layer_that_takes_no_scale_is_reported():
    notes = {layer.name: layer.note for layer in quantize(tiny_model("gpt2"), "awq").quantization_report.layers}
    assert "not scaled" in notes["transformer.h.0.mlp.c_proj"] and "not scaled" not in notes["transformer.h.0.mlp.c_fc"]


def test_tuning_that_makes_the_model_worse_is_dropped(monkeypatch):
    def tuned_at(rate):
        monkeypatch.setattr(tuning, "LEARNING_RATE", rate)
        return logits_of(quantize(tiny_model("llama", num_hidden_layers=1), "best", bits=2))

    expected, untuned = logits_of(tiny_model("llama", num_hidden_layers=1)), tuned_at(0)
    assert torch.equal(tuned_at(1.0), untuned)
    assert relative_error(tuned_at(0.005), expected) < relative_error(untuned, expected)


def test_best_takes_a_single_short_sample_and_windows_of_uneven_length():
    for dataset in [[5, 6, 7]], [list(range(3, 45))]:
        model, ids = tiny_model("llama", num_hidden_layers=1), torch.tensor(dataset)
        ways = (
            quantize(copy.deepcopy(model), method, **text)
            for method, text in [("best", {"dataset": dataset}), ("rtn", {})]
        )
        best, rtn = (relative_error(logits_of(each, ids), logits_of(model, ids)) for each in ways)
        assert best < rtn


@pytest.mark.parametrize("options", [{"method": "best"}, {"method": "teq"}, {"method": "gptq", "max_size": "1MB"}])
def test_what_needs_gradients_is_refused_in_inference_mode(options):
    with torch.inference_mode(), pytest.raises(ValueError, match="needs gradients"):
        quantize(tiny_model("llama"), **options)


def test_best_refuses_a_model_that_predicts_no_next_token():
    with pytest.raises(ValueError, match="causal language models"):
        quantize(tiny_model("bert", AutoModelForSequenceClassification), "best")


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_of_few_bits_is_calibrated(tied):
    model = quantize(tiny_model("llama", tie_word_embeddings=tied), "gptq", embedding_bits=4)
    embeddings = [layer.method for layer in model.quantization_report.layers if "layers" not in layer.name]
    assert embeddings == (["gptq"] if tied else ["rtn", "gptq"])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
