from dataclasses import replace

import pytest
import torch

from optimum.intel.neural_compressor.algorithms.dither import round_changed
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.weight import Scheme
from tests.tiny import relative_error


def normal(seed):
    return torch.randn(512, 256, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("scheme", [Scheme(2, 32, False), Scheme(4, 64, True), Scheme(8, -1, True)], ids=str)
@pytest.mark.parametrize("bits", [2, 5, 8])
def test_values_that_have_not_changed_stay_exact_in_any_order(scheme, bits):
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0)).int()
    old = replace(round_to_nearest(normal(0), scheme), input_order=order)
    new = round_changed(old, old.dequantize(), bits)
    assert new.scheme.bits == max(bits, scheme.bits) and torch.equal(new.dequantize(), old.dequantize())


def test_a_twentieth_of_a_step_survives_where_rounding_to_nearest_loses_it():
    old = round_to_nearest(normal(0), scheme := Scheme(4, 64, False))
    change = normal(1) * old.scales.float().mean() / 20

    def kept(new):
        return float(((new.dequantize() - old.dequantize()) * change).sum() / change.square().sum())

    assert kept(round_changed(old, old.dequantize() + change, 4)) == pytest.approx(1, abs=0.07)
    assert kept(round_to_nearest(old.dequantize() + change, scheme)) < 0.3


def test_values_that_outgrow_their_grid_get_a_new_one():
    old = round_to_nearest(normal(0) * (torch.arange(512) % 2)[:, None], Scheme(4, 64, False))
    values = 3 * normal(1)
    assert relative_error(round_changed(old, values, 8).dequantize(), values) < 0.01
