import pytest
import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCQuantizer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    convert_to_quantized_model,
)
from tests.tiny import logits_of, tiny_model, token_ids

GPTQ = {"quant_method": "gptq", "dataset": token_ids(4, 16).tolist(), "seq_len": 16}


def gemma():
    return tiny_model("gemma3_text", hidden_size=96)  # bfloat16 can't hold the square root of 96.


def while_loading(model, config, folder):
    model.save_pretrained(folder)
    return INCModelForCausalLM.from_pretrained(folder, quantization_config=config)


def in_place(model, config, folder):
    return convert_to_quantized_model(model, config)


def by_the_quantizer(model, config, folder):
    (quantizer := INCQuantizer(model)).quantize(config, folder)
    return quantizer._quantized_model


@pytest.mark.parametrize("way", [while_loading, in_place, by_the_quantizer])
@pytest.mark.parametrize("config", [INCWeightQuantizationConfig(), PostTrainingQuantConfig(approach="dynamic")])
def test_a_bfloat16_model_gives_the_same_logits_after_saving_and_loading(way, config, tmp_path):
    made = way(gemma().bfloat16(), config, tmp_path / "first")
    made.save_pretrained(tmp_path / "out")
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path / "out")), logits_of(made))


def test_calibration_sees_the_buffers_of_the_model_that_will_be_loaded(tmp_path):
    gemma().bfloat16().save_pretrained(tmp_path / "float")
    saved = []
    for dtype in (torch.bfloat16, torch.float32):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", dtype=dtype)
        INCQuantizer(model).quantize(INCWeightQuantizationConfig(**GPTQ), tmp_path / "out")
        saved.append(logits_of(INCModelForCausalLM.from_pretrained(tmp_path / "out")))
    assert torch.equal(*saved)
