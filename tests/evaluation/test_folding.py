import torch

from optimum.intel.neural_compressor.evaluation.folding import fit_scales
from tests.tiny import relative_error


def draw(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


ORIGINAL, NOISE = draw(96, 128, seed=0), 0.05 * draw(96, 128, seed=1)
SCALES = draw(96, 1, seed=2).exp() * draw(128, seed=3).exp()


def test_row_and_column_scales_are_removed_and_the_error_stays():
    quantized = (ORIGINAL + NOISE) * SCALES
    assert relative_error(fit_scales(quantized, ORIGINAL).remove(quantized) - ORIGINAL, NOISE) < 0.5


def test_a_weight_that_was_only_rounded_is_left_as_it_is():
    for quantized in (ORIGINAL, ORIGINAL + NOISE):
        assert torch.equal(fit_scales(quantized, ORIGINAL).remove(quantized), quantized)


def test_channels_of_zeros_or_rounded_away_do_not_blow_up():
    original, quantized = ORIGINAL.clone(), ORIGINAL * SCALES
    original[3] = quantized[3] = quantized[:, 5] = 0
    error = fit_scales(quantized, original).remove(quantized) - original
    assert torch.equal(error[:, 5], -original[:, 5]) and error.norm() < 1.1 * original[:, 5].norm()


def test_unrelated_weights_have_no_scales():
    assert fit_scales(NOISE, ORIGINAL) is None
