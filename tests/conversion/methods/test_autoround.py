import sys

import pytest
import torch

from optimum.intel.neural_compressor import (
    AutoRoundConfig,
    INCModelForCausalLM,
    INCWeightQuantizationConfig,
    convert_to_quantized_model,
)
from tests.tiny import logits_of, relative_error, tiny_config, tiny_model, token_ids

pytest.importorskip("auto_round")
pytestmark = pytest.mark.usefixtures("general_path")

SCHEME = {"bits": 3, "group_size": 32, "embedding_bits": 16, "compute_dtype": "fp32"}
TUNING = {"quant_method": "autoround", "dataset": token_ids(32, 32, seed=1).tolist(), "seq_len": 32, "batch_size": 8}
QUICK = SCHEME | TUNING | {"iters": 4, "lr": 0.05}


def methods_of(model):
    return {layer.method for layer in model.quantization_report.layers if layer.method}


@pytest.mark.parametrize(
    ("model_type", "sym"),
    [("llama", False), ("llama", True), ("gpt2", False), ("gemma3_text", False), ("mixtral", False)],
)
@pytest.mark.slow
def test_it_beats_rounding_to_nearest_on_other_text(model_type, sym, quantized):
    ids = token_ids(16, 32, seed=2)
    reference = logits_of(tiny_model(model_type), ids)
    tuned = quantized(model_type, sym=sym, iters=40, **SCHEME, **TUNING)
    nearest = quantized(model_type, sym=sym, use_mse_search=True, **SCHEME)
    assert methods_of(tuned) == {"autoround"}
    assert relative_error(logits_of(tuned, ids), reference) < relative_error(logits_of(nearest, ids), reference)


def test_it_is_reproducible_and_leaves_random_state_and_gradients_alone(quantized):
    state = torch.get_rng_state()
    first, second = quantized(**QUICK), quantized(**QUICK)
    assert methods_of(first) == {"autoround"}
    assert torch.equal(logits_of(first), logits_of(second))
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in first.parameters())


@pytest.mark.parametrize(
    "change", [{"iters": 5}, {"lr": 0.04}, {"minmax_lr": 0.03}, {"gradient_accumulate_steps": 2}, {"seed": 1}], ids=str
)
def test_an_option_changes_the_result(change, quantized):
    assert not torch.equal(logits_of(quantized(**QUICK | change)), logits_of(quantized(**QUICK)))


def test_a_block_that_tuning_makes_worse_is_rounded_to_nearest(quantized):
    model = quantized(**QUICK | {"lr": 50.0})
    assert methods_of(model) == {"rtn"}
    assert "tuning did not lower the error" in str(model.quantization_report)
    assert torch.equal(logits_of(model), logits_of(quantized(**SCHEME, use_mse_search=True)))


def test_an_expert_that_no_token_reaches_is_rounded_to_nearest(quantized):
    model = quantized("mixtral", **QUICK | {"dataset": [[5, 5]], "seq_len": 2})
    assert "no calibration token reached experts" in str(model.quantization_report)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_result_survives_saving(bits, tmp_path):
    config = AutoRoundConfig(bits, dataset=TUNING["dataset"], group_size=32, sym=True, seq_len=32, iters=20)
    config.minmax_lr = 1e-5  # The usual rate moves an 8-bit grid by several steps at a time.
    model = convert_to_quantized_model(tiny_model("llama"), config)
    model.save_pretrained(tmp_path)
    assert methods_of(model) == {"autoround"}
    assert torch.equal(logits_of(INCModelForCausalLM.from_pretrained(tmp_path)), logits_of(model))


def test_only_quantizing_needs_the_package(quantized, monkeypatch, tmp_path):
    quantized(**QUICK).save_pretrained(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "auto_round"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert INCModelForCausalLM.from_pretrained(tmp_path).quantization_config.iters == 4
    config = INCWeightQuantizationConfig(quant_method="autoround")
    tiny_config("llama").save_pretrained(tmp_path / "no weights")
    with pytest.raises(ImportError, match=r"pip install 'auto-round"):
        INCModelForCausalLM.from_pretrained(tmp_path / "no weights", quantization_config=config)


def test_inference_mode_is_refused(quantized):
    with torch.inference_mode(), pytest.raises(ValueError, match="needs gradients"):
        quantized(**QUICK)
