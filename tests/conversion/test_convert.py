import pytest
import torch
from transformers import AutoModel

from optimum.intel.neural_compressor import INCWeightQuantizationConfig, convert_to_quantized_model
from optimum.intel.neural_compressor.conversion.model import targets
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.tiny import logits_of, relative_error, tiny_model, with_weights_of

GPTQ = {"quant_method": "gptq", "num_samples": 2, "seq_len": 8}


@pytest.mark.parametrize(
    ("width", "groups"),
    [(576, "groups of 64"), (96, "groups of 32"), (48, "groups of 16"), (72, "groups of 8"), (67, "one group a row")],
)
def test_a_width_that_the_group_size_does_not_divide_is_reported(width, groups, quantized):
    report = quantized("llama", {"intermediate_size": width}).quantization_report
    assert f"4 bits, {groups}, asymmetric, by rtn (128 does not divide {width} inputs)" in str(report)


def test_a_tied_head_is_quantized_once(quantized):
    model = quantized("llama", {"tie_word_embeddings": True})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(layer.scheme.startswith("8 bits") for layer in model.quantization_report.layers) == 1


def test_a_weight_that_the_model_computes_with_stays_float_and_is_reported(notices, general_path):
    model = tiny_model("llama")
    model.lm_head.register_forward_hook(lambda layer, inputs, output: output / layer.weight.norm())
    convert_to_quantized_model(model, INCWeightQuantizationConfig())
    assert "lm_head: float (the model's code reads it with" in str(model.quantization_report)
    expected = logits_of(with_weights_of(model, tiny_model("llama"))) / model.lm_head.weight.detach().norm()
    assert relative_error(logits_of(model), expected) < 0.04 and not notices()


def test_a_model_that_reads_images_is_rounded_but_not_calibrated(notices):
    model = tiny_model("vit", AutoModel, image_size=32)
    with pytest.raises(ValueError, match="use the method rtn"):
        convert_to_quantized_model(model, INCWeightQuantizationConfig(**GPTQ))
    images = torch.linspace(-1, 1, 3 * 32 * 32).view(1, 3, 32, 32)
    before = model(images).last_hidden_state
    convert_to_quantized_model(model, INCWeightQuantizationConfig(bits=8))
    assert "projection: float (it is no linear layer" in str(model.quantization_report)
    assert isinstance(model.pooler.dense.weight, MatrixTensor) and not notices()
    torch.testing.assert_close(model(images).last_hidden_state, before, atol=0.1, rtol=0)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
@pytest.mark.parametrize("options", [{}, GPTQ], ids=["rtn", "gptq"])
def test_ctrl_c_leaves_the_model_as_it_was(options, model_type, monkeypatch):
    def state():
        modules = [(type(module), module.training, len(module._forward_pre_hooks)) for module in model.modules()]
        tensors = [id(tensor) for tensor in (*model.parameters(), *model.buffers())]
        return modules, tensors, model.config.to_dict(), model.config._experts_implementation

    def pack_a_few(*args, **kwargs):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return pack(*args, **kwargs)

    model, pack, calls = tiny_model(model_type).bfloat16().train(), targets.pack, iter(range(999))
    before = state()
    monkeypatch.setattr(targets, "pack", pack_a_few)
    with pytest.raises(KeyboardInterrupt):
        convert_to_quantized_model(model, INCWeightQuantizationConfig(**options))
    assert state() == before
    assert torch.equal(logits_of(model.eval()), logits_of(tiny_model(model_type).bfloat16()))


def test_a_model_in_training_mode_ends_in_eval_mode():
    model = convert_to_quantized_model(tiny_model("gpt2").train(), INCWeightQuantizationConfig())
    assert not any(module.training for module in model.modules())


def test_a_model_that_shares_its_config_is_left_alone():
    model = tiny_model("mixtral")
    other = type(model)(model.config)
    before = other.config.to_dict()
    convert_to_quantized_model(model, INCWeightQuantizationConfig())
    assert other.config.to_dict() == before and model.model.config is model.config


def test_weights_too_large_for_their_scales_name_the_layer_and_the_cure():
    model = tiny_model("llama")
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e7
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj.*scale_dtype='fp32'"):
        convert_to_quantized_model(model, INCWeightQuantizationConfig())


def test_a_model_with_nothing_to_quantize_is_refused(quantized):
    with pytest.raises(ValueError, match="no layer left"):
        quantized(modules_to_not_convert=["model", "lm_head"])
