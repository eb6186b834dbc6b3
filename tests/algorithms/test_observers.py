import pytest
import torch

from optimum.intel.neural_compressor.algorithms.activations import rounded, static_grid
from optimum.intel.neural_compressor.algorithms.observers import Histogram, Sample
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.weight import InputScales, QuantizedWeight, Rounding, Scheme


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def histogram_of(*parts):
    histogram = Histogram()
    for part in parts:
        histogram.add(part)
    return histogram


def test_a_histogram_that_had_to_grow_gives_the_true_percentiles():
    parts = [torch.zeros(5), *(normal(20000) * spread + 1 for spread in (0.1, 1, 7))]
    expected = torch.cat(parts).quantile(torch.tensor([0.01, 0.99])).tolist()
    assert histogram_of(*parts).percentile_range(99) == pytest.approx(expected, abs=0.05)


def test_kl_clips_a_stray_value_but_not_an_even_spread():
    assert 3 < histogram_of(normal(200000), torch.tensor([30.0])).kl_range()[1] < 15
    assert histogram_of(torch.linspace(-1, 3, 100000)).kl_range() == pytest.approx((-1, 3), abs=0.05)


def test_a_sample_stays_small_and_draws_from_early_and_late_rows_alike():
    sample = Sample(8)
    for batch in range(100):
        sample.add(torch.full((50, 8), float(batch)))
    assert len(sample.rows) == 256 and 43 < sample.rows.mean() < 56


@pytest.mark.parametrize("rounding", [Rounding.STATIC, Rounding.TOKEN, Rounding.ONCE])
@pytest.mark.parametrize("width", [128, 160, 120, 80])
def test_the_roundings_that_layers_are_judged_by_are_those_of_the_kernels(rounding, width):
    x = normal(9, width) + 1
    scales = InputScales(None, *static_grid(-1, 3)) if rounding == Rounding.STATIC else InputScales()
    identity = round_to_nearest(torch.eye(width), Scheme(8, -1, True), torch.float32)
    weight = QuantizedWeight(**vars(identity) | {"input_scales": scales})
    judged = rounded(x, rounding, scales)
    assert (pack(weight, rounding=rounding).linear(x) - judged).norm() < 0.1 * (judged - x).norm()
