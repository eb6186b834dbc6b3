import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig, RtnConfig
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor
from tests.tiny import logits_of, tiny_model

BOTH = [INCModelForCausalLM, AutoModelForCausalLM]


@pytest.mark.parametrize("loader", BOTH)
@pytest.mark.parametrize(
    "config", [INCWeightQuantizationConfig(), INCWeightQuantizationConfig(quant_method="GPTQ"), RtnConfig()], ids=type
)
def test_a_model_is_quantized_while_loading(config, loader, float_folder, tmp_path):
    model = loader.from_pretrained(float_folder, quantization_config=config)
    assert type(model) is LlamaForCausalLM and isinstance(model.model.layers[0].mlp.up_proj.weight, MatrixTensor)
    assert model.quantization_report.wrote_own_text == (config.quant_method == "gptq")
    model.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    for again in BOTH:
        assert torch.equal(logits_of(again.from_pretrained(tmp_path)), logits_of(model))


@pytest.mark.parametrize("loader", BOTH)
def test_a_subfolder_is_quantized_with_its_tokenizer(loader, float_folder, tmp_path):
    shutil.copytree(float_folder, tmp_path / "models" / "one")
    model = loader.from_pretrained(tmp_path / "models", subfolder="one", quantization_config=RtnConfig())
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_transformers_knows_the_method_inc(float_folder):
    model = AutoModelForCausalLM.from_pretrained(float_folder, quantization_config={"quant_method": "inc", "bits": 8})
    assert model.model.layers[0].mlp.up_proj.weight.matrices[0].scheme.bits == 8


@pytest.mark.parametrize("loader", BOTH)
def test_a_quantized_folder_is_not_quantized_again(loader, quantized, tmp_path):
    quantized().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"is (already )?quantized"):
        loader.from_pretrained(tmp_path, quantization_config=INCWeightQuantizationConfig(bits=8))


def test_a_float_folder_loads_as_float(float_folder):
    expected = logits_of(tiny_model("llama", tie_word_embeddings=True))
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(float_folder)), expected)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.float32), ({"dtype": "auto"}, torch.bfloat16), ({"dtype": torch.half}, torch.half)],
)
def test_what_stays_float_is_float32_unless_the_user_chooses(options, dtype, tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    model = INCModelForCausalLM.from_pretrained(tmp_path, quantization_config=RtnConfig(), **options)
    assert logits_of(model).dtype == dtype


def test_a_config_object_may_be_given(quantized, tmp_path):
    model = quantized()
    model.save_pretrained(tmp_path)
    for config in (AutoConfig.from_pretrained(tmp_path), model.config, tmp_path):
        assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path, config=config)), logits_of(model))


def test_an_unknown_method_is_refused_before_its_weights_are_looked_for(tmp_path):
    tiny_model("llama", quantization_config={"quant_method": "hqq"}).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method='hqq'"):
        INCModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "options", [{"file_name": "a.bin"}, {"use_auth_token": "a", "token": "b"}, {"export": True}], ids=str
)
def test_old_arguments_that_cannot_work_are_refused(options, float_folder):
    with pytest.raises(ValueError, match=next(iter(options))):
        INCModelForCausalLM.from_pretrained(float_folder, **options)
