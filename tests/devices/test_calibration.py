"""A GPU computes, and gives what the CPU gives."""

import weakref

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from optimum.intel.neural_compressor import (
    INCModelForCausalLM,
    INCModelForSequenceClassification,
    INCQuantizer,
    INCWeightQuantizationConfig,
    PostTrainingQuantConfig,
    convert_to_quantized_model,
)
from optimum.intel.neural_compressor.algorithms.hessian import Hessian
from optimum.intel.neural_compressor.conversion.offload.device import DeviceOffload
from tests.tiny import logits_of, relative_error, tiny_model, token_ids

pytestmark = pytest.mark.usefixtures("general_path")
TEXT = {"dataset": token_ids(4, 16).tolist(), "seq_len": 16, "compute_dtype": "fp32"}
ONE_BLOCK = {"num_hidden_layers": 1}
CASES = {
    "hqq": ("gpt2", {"quant_method": "hqq", "iters": 2}),
    "gptq": ("mixtral", {"quant_method": "gptq", "embedding_bits": 4, "true_sequential": True, **TEXT}),
    "awq": ("gpt2", {"quant_method": "awq", "sym": True, **TEXT}),
    "teq": ("gpt2", {"quant_method": "teq", "iters": 2, "bits": 3, **TEXT}),
    "autoround": ("llama", {"quant_method": "autoround", "iters": 2, **TEXT}),
    "best": ("gpt2", {"quant_method": "best", **TEXT, "dataset": token_ids(2, 8).tolist(), "seq_len": 8}),
    "a budget": ("llama", {"max_size": "60kB", **TEXT}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_method_is_as_good_there_and_the_model_stays_on_the_cpu(case, gpu):
    model_type, options = CASES[case]
    if case == "autoround":
        pytest.importorskip("auto_round")
    errors = []
    for device in ("cpu", gpu):
        model = tiny_model(model_type, **ONE_BLOCK)
        expected = logits_of(model)
        convert_to_quantized_model(model, INCWeightQuantizationConfig(**options, device=device))
        assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
        errors.append(relative_error(logits_of(model), expected))
    assert errors[1] == pytest.approx(errors[0], rel=0.1)


def test_only_one_block_is_there_at_a_time_and_its_statistics_are_gathered_there(gpu, monkeypatch):
    brought, most, places = weakref.WeakValueDictionary(), [0], set()
    onload, add = DeviceOffload.onload, Hessian.add_as_given

    def counting(self, key, fetch):
        value = onload(self, key, fetch)
        brought[id(value)] = value
        most[0] = max(most[0], len(brought))
        return value

    monkeypatch.setattr(DeviceOffload, "onload", counting)
    monkeypatch.setattr(Hessian, "add_as_given", lambda self, x: (places.add(x.device), add(self, x)))
    config = INCWeightQuantizationConfig(quant_method="gptq", use_mse_search=False, **TEXT)
    model = convert_to_quantized_model(tiny_model("llama", num_hidden_layers=3), config, device=gpu)
    assert model.device == gpu and places == {gpu} and config.device is None
    assert 7 <= most[0] <= 2 * 7  # Its seven layers, as float and as packed.


def test_layer_by_layer_and_resumed_it_loads_onto_the_device(gpu, float_folder, tmp_path):
    config = INCWeightQuantizationConfig(
        quant_method="gptq", use_mse_search=False, use_layer_wise=True, work_dir=tmp_path / "work", **TEXT
    )
    first, resumed = (
        INCModelForCausalLM.from_pretrained(float_folder, quantization_config=config, device_map=gpu) for _ in range(2)
    )
    ids = token_ids().to(gpu)
    assert first.device == gpu and torch.equal(logits_of(first, ids), logits_of(resumed, ids))


def test_a_model_that_is_there_already_stays_there_and_after_an_error_is_as_it_was(gpu):
    model, ids = tiny_model("llama", **ONE_BLOCK).to(gpu), token_ids().to(gpu)
    expected = logits_of(model, ids)
    with pytest.raises(ValueError, match="smallest"):
        convert_to_quantized_model(model, INCWeightQuantizationConfig(max_size=100))
    assert torch.equal(logits_of(model, ids), expected)
    convert_to_quantized_model(model, INCWeightQuantizationConfig(bits=8))
    assert model.device == gpu and 0 < relative_error(logits_of(model, ids), expected) < 0.05


def test_static_int8_is_calibrated_and_tuned_there_and_runs_on_both(gpu, tmp_path):
    model, ids, scored = tiny_model("bert", AutoModelForSequenceClassification, **ONE_BLOCK), token_ids(8), []

    def evaluate(trial):
        scored.append(trial.device)
        return (
            1 - relative_error(logits_of(trial, ids.to(trial.device)).cpu(), logits_of(model, ids)) - (len(scored) == 2)
        )

    config = PostTrainingQuantConfig(device=gpu.type, approach="static", recipes={"smooth_quant": True})
    config.accuracy_criterion.tolerable_loss = 0.2
    INCQuantizer.from_pretrained(model, eval_fn=evaluate).quantize(
        config, tmp_path, [{"input_ids": row} for row in ids]
    )
    assert set(scored) == {gpu} and len(scored) > 2
    for device in ("cpu", gpu):
        loaded = INCModelForSequenceClassification.from_pretrained(tmp_path, device_map=device)
        assert 0 < relative_error(logits_of(loaded, ids.to(device)).cpu(), logits_of(model, ids)) < 0.1
