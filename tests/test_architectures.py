import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.tiny import DECODERS, MIXTURES, logits_of, relative_error, tiny_model, token_ids, with_weights_of

METHODS = {"rtn": {}, "gptq": {"quant_method": "gptq", "num_samples": 4, "seq_len": 24}}
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
pytestmark = pytest.mark.usefixtures("general_path")


@pytest.mark.parametrize("method", ["rtn", pytest.param("gptq", marks=pytest.mark.slow)])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("model_type", DECODERS + MIXTURES)
def test_a_language_model_is_quantized_saved_loaded_and_run(model_type, tied, method, quantized, notices, tmp_path):
    overrides = {"tie_word_embeddings": tied}
    model = quantized(model_type, overrides, compute_dtype="fp32", **METHODS[method])
    reference = with_weights_of(model, tiny_model(model_type, **overrides))
    assert relative_error(logits_of(model), logits_of(reference)) < 1e-4
    assert 1e-3 < relative_error(logits_of(model), logits_of(tiny_model(model_type, **overrides))) < 0.7
    assert method in {layer.method for layer in model.quantization_report.layers}
    large = [parameter for parameter in model.parameters() if parameter.numel() >= 2048]
    assert sum(isinstance(parameter, MatrixTensor) for parameter in large) >= len(large) - 2 * (model_type == "mamba")

    model.save_pretrained(tmp_path)
    loaded = INCModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits_of(loaded), logits_of(model))
    assert (loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight) == tied
    prompt = token_ids(2, 10)
    assert torch.equal(loaded.generate(prompt, **GREEDY), reference.generate(prompt, **GREEDY))
    assert not notices()


@pytest.mark.parametrize("model_type", DECODERS + MIXTURES)
def test_int8_activations_add_little_error(model_type, quantized):
    model = quantized(model_type)
    assert relative_error(logits_of(model), logits_of(with_weights_of(model, tiny_model(model_type)))) < 0.1


@pytest.mark.parametrize("model_type", MIXTURES)
def test_experts_are_quantized_and_routers_stay_float(model_type, quantized):
    parameters = dict(quantized(model_type).named_parameters())
    experts = [parameter for parameter in parameters.values() if parameter.dim() == 3]
    routers = [p for name, p in parameters.items() if p.shape == (4, 64) and not name.endswith("bias")]
    assert experts and all(isinstance(parameter, MatrixTensor) for parameter in experts)
    assert routers and not any(isinstance(parameter, MatrixTensor) for parameter in routers)


@pytest.mark.parametrize(
    ("model_type", "auto_class", "options"),
    [
        ("t5", AutoModelForSeq2SeqLM, {}),
        ("t5", AutoModelForSeq2SeqLM, {"quant_method": "gptq", "dataset": token_ids(4).tolist()}),
        ("bert", AutoModelForMaskedLM, {}),
        ("bert", AutoModelForSequenceClassification, {}),
        ("bert", AutoModelForSequenceClassification, {"quant_method": "gptq", "dataset": token_ids(8).tolist()}),
        ("llama", AutoModelForSequenceClassification, {"quant_method": "gptq", "dataset": token_ids(8).tolist()}),
        ("xlm", AutoModelForMaskedLM, {"quant_method": "gptq", "dataset": token_ids(8).tolist()}),
        ("roberta", AutoModelForMaskedLM, {"quant_method": "gptq", "dataset": token_ids(16).tolist()}),
    ],
)
def test_a_model_of_another_task_is_quantized_saved_and_loaded(model_type, auto_class, options, notices, tmp_path):
    config = INCWeightQuantizationConfig(compute_dtype="fp32", **options)
    model = convert_to_quantized_model(tiny_model(model_type, auto_class), config)
    reference = with_weights_of(model, tiny_model(model_type, auto_class))
    assert relative_error(logits_of(model), logits_of(reference)) < 1e-3
    assert config.quant_method in {layer.method for layer in model.quantization_report.layers}
    model.save_pretrained(tmp_path)
    loaded = auto_class.from_pretrained(tmp_path)
    assert torch.equal(logits_of(loaded), logits_of(model))
    if loaded.config.is_encoder_decoder:
        options = GREEDY | {"decoder_start_token_id": 0}
        assert torch.equal(loaded.generate(token_ids(), **options), reference.generate(token_ids(), **options))
    assert not notices()


@pytest.mark.parametrize("labels", [1, 2])
def test_a_layer_of_one_or_two_outputs_works(labels, tmp_path):
    def make():
        return tiny_model("bert", AutoModelForSequenceClassification, num_labels=labels)

    convert_to_quantized_model(make(), INCWeightQuantizationConfig(compute_dtype="fp32")).save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert isinstance(model.classifier.weight, MatrixTensor)
    assert relative_error(logits_of(model), logits_of(with_weights_of(model, make()))) < 1e-4


def test_conv1d_is_grouped_along_its_inputs(quantized):
    layer = quantized("gpt2", group_size=32).transformer.h[0].mlp.c_fc
    assert layer.weight.shape == (64, 160)
    assert layer.weight.matrices[0].unpack().scales.shape == (160, 2)
