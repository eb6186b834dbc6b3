import pytest
import torch

from optimum.intel.neural_compressor.algorithms.hqq import HqqOptions, hqq
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.weight import BITS, Scheme

WEIGHT = torch.randn(48, 256, generator=torch.Generator().manual_seed(0)) / 10


def group_errors(quantized, weight=WEIGHT):
    return (quantized.dequantize() - weight).abs().unflatten(1, (-1, 64)).sum(-1)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", BITS)
def test_it_beats_rounding_to_nearest_and_makes_no_group_worse(bits, symmetric):
    scheme = Scheme(bits, 64, symmetric)
    fitted = group_errors(hqq(WEIGHT, scheme, torch.float16, HqqOptions()))
    plain = group_errors(round_to_nearest(WEIGHT, scheme))
    assert (fitted <= plain).all()
    assert fitted.sum() < 0.995 * plain.sum()


def test_more_steps_lower_the_error():
    few, many = (hqq(WEIGHT, Scheme(4, 64, False), torch.float16, HqqOptions(steps)) for steps in (1, 20))
    assert group_errors(many).sum() < group_errors(few).sum()


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_groups_that_are_zero_tiny_constant_or_huge_stay_close(scale_dtype):
    weight = torch.stack([torch.zeros(256), WEIGHT[0] * 1e-7, torch.full((256,), 0.3), WEIGHT[1] * 1e4])
    scheme = Scheme(4, 64, False)
    quantized = hqq(weight, scheme, scale_dtype, HqqOptions())
    assert quantized.scales.dtype == scale_dtype and not quantized.dequantize()[0].any()
    assert (
        group_errors(quantized, weight) <= group_errors(round_to_nearest(weight, scheme, scale_dtype), weight)
    ).all()
