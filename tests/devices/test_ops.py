"""PyTorch's own low-bit ops. The simulated device has stand-ins for those of both vendors."""

from dataclasses import replace

import pytest
import torch

from optimum.intel.neural_compressor.algorithms.activations import rounded, static_grid
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.gpu import choice, ops
from optimum.intel.neural_compressor.kernels.matrix import BackendError
from optimum.intel.neural_compressor.weight import InputScales, Rounding, Scheme
from tests.tiny import relative_error
from tests.weights import random_weight


@pytest.fixture(params=["cuda", "xpu"])
def family(request, gpu, monkeypatch):
    if gpu.type == "sim":
        monkeypatch.setattr(ops, "family", lambda device: request.param)
    elif gpu.type != request.param:
        pytest.skip(f"the device is not {request.param}")
    ops._tiles_obstacle.cache_clear()
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "aten")
    return request.param


@pytest.mark.parametrize("scheme", [Scheme(4, 32, False), Scheme(4, 128, True), Scheme(8, -1, True)])
def test_an_op_gives_the_product_and_its_weight_comes_back_whole(scheme, family, gpu):
    weight, bias = random_weight(scheme, 72, 384), torch.randn(72).bfloat16()
    matrix = pack(weight.to(gpu))
    for rows in (1, 40):
        x = torch.randn(rows, 384).bfloat16()
        y = matrix.linear(x.to(gpu), bias.to(gpu))
        assert y.dtype == x.dtype and relative_error(y.cpu(), x.float() @ weight.dequantize().T + bias) < 0.01
    assert torch.equal(matrix.unpack().words, weight.words) and torch.equal(matrix.unpack().scales, weight.scales)
    assert torch.equal(matrix.dequantize().cpu(), weight.dequantize())
    assert torch.equal(matrix.rows(torch.tensor([9, 3], device=gpu)).cpu(), weight.dequantize()[[9, 3]])


@pytest.mark.parametrize("rounding", [Rounding.TOKEN, Rounding.STATIC])
def test_int8_inputs_are_rounded_as_on_the_cpu(rounding, family, gpu):
    x = torch.randn(5, 64) + 0.5
    scales = InputScales(None, *static_grid(-1.0, 2.0)) if rounding == Rounding.STATIC else InputScales()
    weight = replace(random_weight(Scheme(8, -1, True), 24, 64), input_scales=scales)
    matrix, expected = pack(weight.to(gpu), rounding=rounding), rounded(x, rounding, scales) @ weight.dequantize().T
    by_int8, _ = ops.ops_for(matrix.held)
    assert relative_error(by_int8.run(x.to(gpu), matrix.held).cpu(), expected) < 2e-3
    assert relative_error(matrix.linear(x.to(gpu)).cpu(), expected) < 0.02  # Whichever is faster keeps the limits.


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [(Scheme(3, 32, True), "4 and 8 bits"), (Scheme(4, 16, True), "groups"), (Scheme(8, -1, False), "symmetric")],
)
def test_a_layer_past_the_ops_limits_is_refused_by_cause_or_else_runs_elsewhere(
    scheme, cause, family, gpu, monkeypatch
):
    weight, x = random_weight(scheme, 16, 128), torch.randn(2, 128)
    with pytest.raises(BackendError, match=f"OPTIMUM_INC_BACKEND=aten can't run a layer of 128 inputs.*{cause}"):
        pack(weight.to(gpu))
    monkeypatch.delenv("OPTIMUM_INC_BACKEND")
    assert relative_error(pack(weight.to(gpu)).linear(x.to(gpu)).cpu(), x @ weight.dequantize().T) < 2e-3


def test_cudas_op_is_not_given_a_layout_that_it_would_not_make_itself(family, gpu, monkeypatch):
    weight = random_weight(Scheme(4, 32, True), 16, 128).to(gpu)
    if family == "xpu":
        assert not pack(weight).held.tiled
        return
    with pytest.raises(BackendError, match="float32"):
        pack(weight).linear(torch.ones(1, 128, device=gpu))
    ops._tiles_obstacle.cache_clear()
    monkeypatch.setattr(ops, "tiled_words", lambda codes: torch.zeros(codes.numel() // 8, dtype=torch.int32))
    with pytest.raises(BackendError, match="unknown"):
        pack(weight)
    ops._tiles_obstacle.cache_clear()


def test_on_a_real_gpu_every_kernel_that_fits_is_right_and_none_is_the_slow_one(gpu, notices):
    if gpu.type not in ("cuda", "xpu"):
        pytest.skip("needs a real GPU")
    for scheme in (Scheme(4, 128, False), Scheme(4, 64, True), Scheme(8, -1, True), Scheme(2, 32, False)):
        held = pack(random_weight(scheme, 1024, 2048).to(gpu)).held
        for rows in (1, 16, 64, 512):
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                assert choice.choose(held, rows, dtype).backend in ("aten", "triton")
    assert not notices()
