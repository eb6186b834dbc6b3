import pytest
import torch

from optimum.intel.neural_compressor.algorithms.autoround import TunableRounding
from optimum.intel.neural_compressor.weight import BITS, Scheme

pytest.importorskip("auto_round")


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", BITS)
def test_the_result_holds_exactly_the_values_that_were_tuned(bits, symmetric, scale_dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(128, 24, generator=generator).T
    weight[0] = 0
    for group_size in (32, -1):
        rounding = TunableRounding(weight, Scheme(bits, group_size, symmetric), scale_dtype)
        with torch.no_grad():
            rounding.nudges.uniform_(-0.5, 0.5, generator=generator)
            rounding.range_shares.uniform_(0.5, 1, generator=generator)
        assert torch.equal(rounding.result().dequantize(), rounding.values())


def test_a_zero_point_past_the_last_code_does_not_wrap_around():
    weight = -torch.rand(256, 32, generator=torch.Generator().manual_seed(0))
    rounding = TunableRounding(weight, Scheme(8, 32, False), torch.bfloat16)
    assert (rounding.result().dequantize() - weight).abs().max() < 0.01
