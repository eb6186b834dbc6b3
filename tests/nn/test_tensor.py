"""A quantized model, used in the ways that a float one is."""

import copy
import io
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.tiny import logits_of, relative_error, tiny_model, tiny_tokenizer, token_ids, with_weights_of

TIED = {"tie_word_embeddings": True}


@pytest.fixture(params=["llama", "gpt2", "mixtral"])
def model_type(request):
    return request.param


@pytest.fixture(params=["fresh", "loaded"])
def model(request, model_type, quantized, tmp_path_factory):
    model = quantized(model_type, TIED, compute_dtype="fp32")
    if request.param == "fresh":
        return model
    model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return AutoModelForCausalLM.from_pretrained(folder)


def is_packed_and_tied(model):
    weight = model.get_input_embeddings().weight
    return isinstance(weight, MatrixTensor) and weight is model.get_output_embeddings().weight


def test_a_deep_copy_runs_and_saves_itself(model, tmp_path):
    twin, before = copy.deepcopy(model), logits_of(model)
    assert is_packed_and_tied(twin) and torch.equal(logits_of(twin), before)
    next(parameter for parameter in twin.parameters() if parameter.dim() == 1).data.mul_(2)
    twin.save_pretrained(tmp_path)
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(twin))
    assert torch.equal(logits_of(model), before) and not torch.equal(logits_of(twin), before)


def test_a_pickled_state_dict_loads_into_another_quantized_model(model, model_type, quantized):
    other = quantized(model_type, TIED, bits=8)
    other.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())))
    assert is_packed_and_tied(other) and torch.equal(logits_of(other), logits_of(model))


def test_the_whole_model_goes_through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert is_packed_and_tied(twin) and torch.equal(logits_of(twin), logits_of(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_float_type_leaves_the_weights_packed(dtype, model, notices, tmp_path):
    before = logits_of(model)
    model.to(dtype).to("cpu")
    assert is_packed_and_tied(model) and {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert logits_of(model).dtype == dtype and relative_error(logits_of(model), before) < 0.1
    model.save_pretrained(tmp_path)
    assert INCModelForCausalLM.from_pretrained(tmp_path).dtype == dtype
    assert not notices()


@pytest.mark.parametrize("method", ["rtn", "gptq"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_of_16_bits_keeps_its_type(dtype, method, model_type, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", dtype=dtype)
    options = {"dataset": token_ids(8).tolist()} if method == "gptq" else {}
    convert_to_quantized_model(model, INCWeightQuantizationConfig(bits=8, quant_method=method, **options))
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert relative_error(logits_of(model), logits_of(tiny_model(model_type))) < 0.15
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path / "out")), logits_of(model))


def test_everything_works_in_inference_mode(model, model_type, quantized, tmp_path):
    expected = logits_of(model)
    with torch.inference_mode():
        assert torch.equal(logits_of(model), expected)
        quantized(model_type, TIED, compute_dtype="fp32").save_pretrained(tmp_path)
        loaded = INCModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits_of(loaded), expected)


def test_gradients_pass_through_the_layers(model, model_type):
    reference, ids = with_weights_of(model, tiny_model(model_type, **TIED)), token_ids()
    for each in (model, reference):
        each(ids, labels=ids).loss.backward()
    trained = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained
    for name, gradient in trained.items():
        assert relative_error(gradient, reference.get_parameter(name).grad) < 1e-3


def test_a_pipeline_takes_the_model(model):
    tokenizer, options = tiny_tokenizer(), {"max_new_tokens": 4, "do_sample": False}
    (answer,) = pipeline("text-generation", model, tokenizer=tokenizer)("Hello", return_tensors=True, **options)
    prompt = tokenizer("Hello", return_tensors="pt").input_ids
    assert answer["generated_token_ids"] == model.generate(prompt, **options)[0].tolist()


def test_tying_again_changes_nothing(model):
    before = logits_of(model)
    model.tie_weights()
    assert is_packed_and_tied(model) and torch.equal(logits_of(model), before)


def test_the_footprint_counts_packed_bytes_and_parameters_are_counted_as_before(model, model_type):
    original = tiny_model(model_type, **TIED)
    assert 1 / 8 < model.get_memory_footprint() / original.get_memory_footprint() < 1 / 4
    assert model.num_parameters() == original.num_parameters()
    assert "4 bits, groups of 64" in repr(model)


def test_an_operation_without_a_kernel_is_right_and_says_so_once(quantized, notices):
    weight = quantized().lm_head.weight
    assert torch.equal(weight * 2, weight.dequantize() * 2) and torch.equal(weight * 3, weight.dequantize() * 3)
    assert len(notices()) == 1


def test_moving_to_a_device_that_holds_nothing_is_refused(quantized):
    with pytest.raises(ValueError, match="meta"):
        quantized().to("meta")
