"""What needs no IPEX: keeping away from one that would end the process, and the XPU side on a stand-in.

The stand-in follows the source of IPEX 2.8.10+xpu. tests/ipex/ runs the real one.
"""

import sys
from enum import IntEnum
from types import SimpleNamespace

import pytest
import torch

from optimum.intel.neural_compressor.kernels import backends, ipex
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.kernels.matrix import BackendError
from optimum.intel.neural_compressor.kernels.native import NativeMatrix
from optimum.intel.neural_compressor.weight import Rounding, Scheme
from tests.tiny import relative_error
from tests.weights import random_weight

WEIGHT = random_weight(Scheme(4, 32, False), 40, 64)
QuantMethod = IntEnum("QuantMethod", {"GPTQ_GEMM": 0, "AWQ_GEMM": 1})


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Sets the versions. Importing this IPEX fails the test."""
    (tmp_path / f"{ipex.PACKAGE}.py").write_text("raise AssertionError('IPEX was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, ipex.PACKAGE, raising=False)
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "ipex")

    def set_versions(ipex_version, torch_version):
        monkeypatch.setattr(ipex, "installed_version", lambda: ipex_version)
        monkeypatch.setattr(torch, "__version__", torch_version)

    return set_versions


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ((None, "2.8.0"), "not installed.*`ipex` extra"),
        (("2.8.0", "2.13.0+cpu"), r"not IPEX 2\.8\.0 and torch 2\.13\.0"),
        (("2.8.0", "2.80.0"), "torch 2.80"),
        (("2.7.0", "2.8.0"), r"not IPEX 2\.7\.0"),
        (("2.8.10+xpu", "2.8.0+xpu"), "built for xpu, not cpu"),
    ],
)
def test_an_ipex_that_can_not_run_is_refused_and_never_imported(versions, cause, installed, monkeypatch):
    installed(*versions)
    monkeypatch.setattr(backends, "accelerators", list)
    with pytest.raises(BackendError, match=cause):
        pack(WEIGHT)
    with pytest.raises(BackendError, match=cause):  # As unpickling does it.
        ipex.IpexCpuMatrix(WEIGHT, Rounding.ONCE, False)


def test_ipex_is_not_imported_on_a_cpu_without_avx2(installed, monkeypatch):
    installed("2.8.0", "2.8.0")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    with pytest.raises(BackendError, match="AVX2"):
        pack(WEIGHT)


def test_ipex_is_not_imported_unless_asked_for(installed, monkeypatch):
    installed("2.8.0", "2.8.0")
    monkeypatch.delenv("OPTIMUM_INC_BACKEND")
    assert isinstance(pack(WEIGHT), NativeMatrix)


def test_with_the_build_for_xpu_a_model_waits_on_our_kernels_until_it_moves(installed, monkeypatch):
    installed("2.8.10+xpu", "2.8.0+xpu")
    monkeypatch.setattr(backends, "accelerators", lambda: [torch.device("xpu", 0)])
    assert isinstance(pack(WEIGHT), NativeMatrix)


def nibbles(words):
    return words[..., None] >> 4 * torch.arange(8) & 15


def layer_on_xpu(qweight, scales, zero_points, inputs, outputs, qconfig, group_size, quant_method):
    assert (qweight.dtype, scales.dtype) == (torch.int32, torch.float16) and qweight.is_contiguous()
    if quant_method == QuantMethod.GPTQ_GEMM:  # Whatever the zero points say.
        codes, zeros = nibbles(qweight).mT.reshape(inputs, outputs), torch.full(scales.shape, 8)
    else:
        codes, zeros = (nibbles(words)[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1) for words in (qweight, zero_points))
    group = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    values = (codes - zeros[group]) * scales[group].float()
    qweight.zero_(), scales.zero_()  # It lays them out anew, in place.

    def multiply(x):
        assert x.dtype == torch.float16 and x.dim() == 2 and x.is_contiguous()
        return (x.float() @ values).half()

    return multiply


@pytest.fixture
def on_stand_in(monkeypatch):
    def make(weight, from_weight=layer_on_xpu):
        layer = SimpleNamespace(from_weight=from_weight)
        interface = SimpleNamespace(IPEXWeightOnlyQuantizedLinear=layer, QuantMethod=QuantMethod)
        monkeypatch.setitem(sys.modules, ipex.PACKAGE, SimpleNamespace(llm=SimpleNamespace(quantization=interface)))
        monkeypatch.setattr(ipex, "import_obstacle", lambda device_type: None)
        return ipex.IpexXpuMatrix(weight, Rounding.ONCE, False)

    return make


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("group", "outputs", "inputs"), [(32, 1, 32), (64, 40, 192), (128, 64, 256), (-1, 32, 96)])
def test_the_xpu_side_multiplies_on_the_stand_in_and_keeps_its_weight(symmetric, group, outputs, inputs, on_stand_in):
    weight = random_weight(Scheme(4, group, symmetric), outputs, inputs)
    values, x, bias = weight.dequantize(), torch.randn(2, 9, inputs).bfloat16(), torch.ones(outputs)
    matrix = on_stand_in(weight)
    y = matrix.linear(x, bias)
    assert y.dtype == x.dtype and relative_error(y, x.float() @ values.T + bias) < 0.01
    assert torch.equal(matrix.unpack().dequantize(), values)


@pytest.mark.parametrize("spoil", [lambda y: 1.2 * y, lambda y: y * torch.nan, lambda y: y if len(y) > 1 else 0 * y])
def test_a_kernel_that_gives_wrong_results_is_refused_at_load(spoil, on_stand_in):
    def spoilt(*arguments, **options):
        layer = layer_on_xpu(*arguments, **options)
        return lambda x: spoil(layer(x))

    with pytest.raises(BackendError, match="wrong results"):
        on_stand_in(WEIGHT, spoilt)


def test_8_bits_are_refused_on_xpu(on_stand_in):
    with pytest.raises(BackendError, match=r"takes 4 bits.*embedding_bits"):
        on_stand_in(random_weight(Scheme(8, -1, True), 32, 64))
