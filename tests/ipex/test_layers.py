import importlib
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.ipex import GROUP_SIZES, PACKAGE, IpexMatrix, has_cpu_kernels
from optimum.intel.neural_compressor.kernels.matrix import BackendError
from optimum.intel.neural_compressor.weight import FLOAT_TYPES, InputScales, QuantizedWeight, Rounding, Scheme
from tests.tiny import relative_error
from tests.weights import random_weight

WEIGHT = random_weight(Scheme(4, 32, False), 40, 64)


def assert_same(weight, other):
    assert (weight.scheme, weight.scales.dtype) == (other.scheme, other.scales.dtype)
    assert torch.equal(weight.words, other.words) and torch.equal(weight.dequantize(), other.dequantize())


@pytest.mark.parametrize("seed", range(96))
def test_a_random_layer_multiplies_as_its_floats_do_and_gives_back_its_codes(seed, device):
    choose = random.Random(seed)
    group = choose.choice([*GROUP_SIZES, -1])
    scheme = Scheme(8 if seed % 4 > 1 and device.type == "cpu" else 4, group, bool(seed % 2))
    sizes = choose.choice([1, 8, 31, 32, 33, 100, 256]), max(group, 32) * choose.choice([1, 2, 3, 9])
    weight, twin = (random_weight(scheme, *sizes, random.Random(seed).choice(FLOAT_TYPES), seed) for _ in range(2))
    matrix = pack(weight.to(device), rounding=choose.choice([Rounding.NONE, Rounding.ONCE, Rounding.TWICE]))
    assert isinstance(matrix, IpexMatrix)
    torch.manual_seed(seed)
    x = torch.randn(*choose.choice([(), (1,), (5,), (3, 11), (70,)]), weight.inputs).to(choose.choice(FLOAT_TYPES))
    bias = torch.randn(weight.outputs)
    y, values = matrix.linear(x.to(device), bias.to(device)).cpu(), twin.dequantize()
    expected = F.linear(x.float(), values, bias)
    assert (y.dtype, y.shape) == (x.dtype, expected.shape) and y.is_contiguous()
    assert (y - expected).norm() < 0.03 * max(expected.norm(), values.norm())
    assert_same(matrix.unpack(), twin)
    assert_same(weight, twin)


def test_exact_rounding_keeps_the_digits_of_float32(cpu):
    x = torch.randn(4, 64)
    assert relative_error(pack(WEIGHT, rounding=Rounding.NONE).linear(x), x @ WEIGHT.dequantize().T) < 1e-5


def test_no_rows_give_no_rows(device):
    assert pack(WEIGHT.to(device)).linear(torch.empty(2, 0, 64, device=device)).shape == (2, 0, 40)


def test_gradients_flow_and_the_float_copy_is_told_of(device, notices):
    x, bias = (torch.randn(size, device=device, requires_grad=True) for size in ((3, 64), (40,)))
    pack(WEIGHT.to(device)).linear(x, bias).sum().backward()
    assert relative_error(x.grad.cpu(), WEIGHT.dequantize().sum(0).expand(3, -1)) < 1e-4
    assert torch.equal(bias.grad.cpu(), torch.full((40,), 3.0))
    assert any("Training on IPEX's layer" in notice for notice in notices())


def test_a_pickled_layer_comes_back_on_ipex(device):
    copy = pickle.loads(pickle.dumps(pack(WEIGHT.to(device))))
    assert isinstance(copy, IpexMatrix)
    assert_same(copy.unpack(), WEIGHT)


def test_a_cpu_for_which_ipex_has_no_kernels_is_told_once(cpu, notices):
    pack(WEIGHT), pack(WEIGHT)
    told = [notice for notice in notices() if "AVX512-FP16" in notice]
    assert len(told) == (not has_cpu_kernels(importlib.import_module(PACKAGE)))


@pytest.mark.parametrize(
    ("scheme", "inputs", "cause"),
    [
        (Scheme(3, 32, False), 64, "IPEX takes 4"),
        (Scheme(4, 16, False), 64, "in groups of 32"),
        (Scheme(4, 96, True), 192, "in groups of 32"),
        (Scheme(4, -1, True), 67, "a multiple of 32 inputs"),
    ],
)
def test_a_layer_that_ipex_does_not_take_is_refused_with_the_cause(scheme, inputs, cause, device):
    with pytest.raises(BackendError, match=f"OPTIMUM_INC_BACKEND=ipex.*{inputs} inputs.*{cause}"):
        pack(random_weight(scheme, 32, inputs).to(device))


def test_static_int8_is_refused(device):
    plain = random_weight(Scheme(8, -1, True), 32, 64)
    weight = QuantizedWeight(plain.scheme, 64, plain.words, plain.scales, None, InputScales(scale=0.1))
    with pytest.raises(BackendError, match="static"):
        pack(weight.to(device), rounding=Rounding.STATIC)


@pytest.mark.parametrize(("x", "error"), [(torch.ones(2, 32), ValueError), (torch.ones(2, 64).int(), TypeError)])
def test_wrong_inputs_never_reach_ipex(x, error, device):
    with pytest.raises(error, match="A quantized layer"):
        pack(WEIGHT.to(device)).linear(x.to(device))
