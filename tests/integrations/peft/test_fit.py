import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig
from tests.integrations.peft.lora import adapted
from tests.tiny import logits_of, relative_error

load = INCModelForCausalLM.from_pretrained


def gptq(**options):
    return INCWeightQuantizationConfig(bits=8, quant_method="gptq", num_samples=2, seq_len=16, **options)


def of_rescaling(notices):
    return [notice for notice in notices() if "rescaled" in notice]


def test_an_adapter_of_the_float_model_fits_only_where_nothing_is_rescaled(float_folder, tmp_path, notices):
    (model := adapted(load(float_folder))).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"gptq rescales.*auto_scale=False"):
        load(tmp_path, quantization_config=gptq())
    loaded = load(tmp_path, quantization_config=gptq(auto_scale=False))
    assert relative_error(logits_of(loaded), logits_of(model)) < 0.05 and not of_rescaling(notices)


@pytest.mark.parametrize("loader", [INCModelForCausalLM, AutoModelForCausalLM])
def test_a_rescaled_model_warns_of_adapters_that_name_another_base(loader, float_folder, tmp_path, notices):
    (model := loader.from_pretrained(float_folder, quantization_config=gptq())).save_pretrained(tmp_path / "base")
    adapted(load(tmp_path / "base")).save_pretrained(tmp_path / "own")
    PeftModel.from_pretrained(load(tmp_path / "own" / ".." / "base"), tmp_path / "own")
    assert not of_rescaling(notices)
    adapted(model).save_pretrained(tmp_path / "other")
    PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "other")
    in_memory, saved = of_rescaling(notices)
    assert "save this model" in in_memory and f"made for {float_folder}" in saved
