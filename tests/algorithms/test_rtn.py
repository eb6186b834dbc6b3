import pytest
import torch

from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.weight import FLOAT_TYPES, Scheme

SCHEMES = [Scheme(bits, size, symmetric) for bits in (4, 8) for size in (8, 32, -1) for symmetric in (True, False)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("scale_dtype", FLOAT_TYPES)
def test_no_weight_moves_by_much_more_than_a_step_and_zeros_stay(scheme, scale_dtype):
    weight = torch.randn(40, 96) * 10.0 ** torch.linspace(-9, 3, 40)[:, None]
    weight[3], weight[4], weight[5, ::2] = 0, weight[4].abs(), 0
    quantized = round_to_nearest(weight, scheme, scale_dtype)
    errors = (quantized.dequantize() - weight).abs().unflatten(1, (scheme.groups(96), -1))
    steps = errors / quantized.scales.float().abs()[..., None]
    assert steps.max() <= 1.6 and steps[20:].mean() < 0.27
    assert not quantized.dequantize()[weight == 0].any()


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_lowers_the_error_and_never_raises_a_groups(symmetric):
    weight, scheme = torch.randn(64, 256), Scheme(4, 64, symmetric)
    plain, searched = (
        (round_to_nearest(weight, scheme, search=search).dequantize() - weight).square().view(-1, 64).sum(1)
        for search in (False, True)
    )
    assert (searched <= plain + 1e-6).all() and searched.sum() < 0.95 * plain.sum()


def test_weights_too_large_for_their_scales_are_refused():
    with pytest.raises(ValueError, match="scale_dtype"):
        round_to_nearest(torch.full((1, 32), 1e7), Scheme(4, 32, False))
