import pytest
import torch

from optimum.intel.neural_compressor.conversion.calibration.replay import Batch, replay
from optimum.intel.neural_compressor.conversion.ranks import Ranks
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

GPTQ = {"quant_method": "gptq", "compute_dtype": "fp32"}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "mixtral", "llama4_text"])
def test_gptq_beats_rounding_to_nearest_on_its_text(model_type, quantized):
    ids = token_ids(8, 32)
    expected = logits_of(tiny_model(model_type), ids)
    models = quantized(model_type, **GPTQ, dataset=ids.tolist(), seq_len=32), quantized(model_type)
    calibrated, rounded = (relative_error(logits_of(model, ids), expected) for model in models)
    assert calibrated < 0.9 * rounded


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gpt_oss"])
@torch.no_grad()
def test_sliding_and_full_blocks_are_replayed_with_their_own_masks_and_positions(model_type):
    model, ids, outputs = tiny_model(model_type), token_ids(), []
    assert model.config.layer_types == ["sliding_attention", "full_attention"] and model.config.sliding_window == 8
    for block in model.model.layers:
        block.register_forward_hook(lambda block, inputs, output: outputs.append(output))
    logits_of(model, ids)
    for index, (_, (call,)) in enumerate(replay(model, list(model.model.layers), [Batch(ids)], Ranks())):
        call()
        torch.testing.assert_close(outputs[-1], outputs[index])
    assert len(outputs) == 5


def test_an_expert_that_no_token_reaches_is_rounded_to_nearest_and_reported(quantized):
    overrides = {"num_local_experts": 8, "num_experts_per_tok": 1}
    model = quantized("mixtral", overrides, **GPTQ, dataset=[[5, 6]], use_mse_search=False)
    record = next(layer for layer in model.quantization_report.layers if layer.name.endswith("experts.down_proj"))
    missed = [int(index) for index in record.note.partition("experts ")[2].partition(", which")[0].split(",")]
    assert len(missed) >= 6
    weights = (each.get_parameter(record.name).dequantize() for each in (model, quantized("mixtral", overrides)))
    assert torch.equal(*(weight[missed] for weight in weights))


def test_padding_never_enters_the_statistics(quantized):
    rows = [row[:length] for row, length in zip(token_ids(3).tolist(), (24, 5, 13), strict=True)]
    padded = {
        "input_ids": torch.tensor([row + [0] * (24 - len(row)) for row in rows]),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (24 - len(row)) for row in rows]),
    }
    uneven, batched = (quantized(**GPTQ, dataset=dataset, seq_len=16) for dataset in (rows, [padded]))
    assert batched.quantization_report.calibration_tokens == 42
    assert torch.equal(logits_of(uneven), logits_of(batched))


def test_endless_data_is_read_only_as_far_as_needed(quantized):
    endless = iter(lambda: [5, 6, 7, 8], None)
    assert quantized(**GPTQ, dataset=endless, num_samples=3, seq_len=8).quantization_report.calibration_tokens == 24


def test_samples_are_held_to_the_context(quantized):
    assert quantized("gpt2", **GPTQ, num_samples=1, seq_len=4096).quantization_report.calibration_tokens == 128


def test_ids_of_another_tokenizer_are_refused(quantized):
    with pytest.raises(ValueError, match="token id 5000"):
        quantized(**GPTQ, dataset=[[1, 5000]])


def test_text_without_a_tokenizer_is_refused(quantized):
    with pytest.raises(ValueError, match="tokenizer"):
        quantized(**GPTQ, dataset=["some text"])
