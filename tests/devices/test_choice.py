"""Choosing among kernels, and forcing a back end."""

import pytest
import torch

from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.gpu import choice, launch
from optimum.intel.neural_compressor.kernels.gpu.matrix import GpuMatrix
from optimum.intel.neural_compressor.kernels.matrix import BackendError
from optimum.intel.neural_compressor.weight import Rounding, Scheme
from tests.tiny import logits_of, relative_error, token_ids
from tests.weights import random_weight

WEIGHT = random_weight(Scheme(4, 32, False), 16, 64)


def fails(*operands):
    raise RuntimeError("out of shared memory")


def offer(monkeypatch, **runs):
    monkeypatch.setattr(launch, "is_interpreted", lambda: False)
    kernels = [choice.Kernel("triton", name, run) for name, run in runs.items()]
    monkeypatch.setattr(choice, "fitting", lambda *problem: iter(kernels))


def test_the_fastest_right_kernel_runs_for_each_number_of_rows(device, monkeypatch, notices):
    right, held = choice.PORTABLE.run, GpuMatrix(WEIGHT.to(device), Rounding.ONCE, False).held
    offer(monkeypatch, wrong=lambda *operands: 1.2 * right(*operands), broken=fails, few=right, many=right)
    monkeypatch.setattr(choice, "time_each", lambda calls, device: [len(calls[0].args[-3]), 10])
    assert [choice.choose(held, rows, torch.float32).variant for rows in (1, 8, 9, 5000)] == [
        "few",
        "few",
        "many",
        "many",
    ]
    (notice,) = notices()
    assert "wrong gave wrong results" in notice and "broken failed with RuntimeError (out of shared memory)" in notice


def test_deterministic_mode_times_nothing_and_a_trial_leaves_the_seed_alone(device, monkeypatch):
    offer(monkeypatch, first=choice.PORTABLE.run, second=choice.PORTABLE.run)
    held, state = GpuMatrix(WEIGHT.to(device), Rounding.ONCE, False).held, torch.get_rng_state()
    monkeypatch.setattr(choice, "CACHE_BYTES", 1024)
    choice.choose(held, 1, torch.float32)
    monkeypatch.setattr(choice, "time_each", fails)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choice.choose(held, 2, torch.float32).variant == "first" and torch.equal(torch.get_rng_state(), state)


def test_without_a_right_kernel_plain_ops_run_and_say_so_but_a_forced_back_end_raises(device, monkeypatch, notices):
    offer(monkeypatch, broken=fails)
    matrix, x = GpuMatrix(WEIGHT.to(device), Rounding.ONCE, False), torch.randn(3, 64)
    assert relative_error(matrix.linear(x.to(device)).cpu(), x @ WEIGHT.dequantize().T) < 1e-5
    assert "which is slow: triton broken failed" in notices()[0]
    with pytest.raises(BackendError, match="=triton can't run a layer of 64 inputs and 16 outputs: triton broken"):
        choice.choose(matrix.held._replace(backend="triton"), 3, torch.float32)


def test_a_name_that_is_no_back_end_or_not_for_this_device_is_refused(device, monkeypatch):
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "marlin")
    with pytest.raises(BackendError, match="OPTIMUM_INC_BACKEND=marlin is no back end: use one of aten, "):
        pack(WEIGHT.to(device))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "triton" if device.type == "cpu" else "native")
    with pytest.raises(BackendError, match=f"not (run )?on {device.type}"):
        pack(WEIGHT.to(device))


@pytest.mark.parametrize("name", ["portable", "aten", "triton"])
def test_a_forced_back_end_runs_the_whole_model(name, device, quantized, tmp_path, monkeypatch):
    if device.type == "sim" and name != "portable":
        pytest.skip("the simulated device has no such kernels")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    model = quantized(sizes=sizes | {"tie_word_embeddings": True}, group_size=64, compute_dtype="fp32")
    model.save_pretrained(tmp_path)
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", f" {name.upper()} ")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    forced, ids = INCModelForCausalLM.from_pretrained(tmp_path, device_map=device, dtype=dtype), token_ids(1, 5)
    assert forced.model.layers[0].mlp.up_proj.weight.matrices[0].name == name
    assert (
        relative_error(logits_of(forced, ids.to(device)).cpu(), logits_of(model, ids))
        < 8 * torch.finfo(dtype).eps + 1e-3
    )


def test_a_forced_back_end_that_cant_run_a_layer_does_not_call_the_folder_damaged(quantized, tmp_path, monkeypatch):
    quantized(bits=3).save_pretrained(tmp_path)
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "aten")
    with pytest.raises(BackendError, match=r"^OPTIMUM_INC_BACKEND=aten can't run a layer of \d+ inputs"):
        INCModelForCausalLM.from_pretrained(tmp_path)
