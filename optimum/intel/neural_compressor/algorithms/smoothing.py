"""SmoothQuant (Xiao et al., 2022): moves the range of large inputs into the weights, which are easier to round."""

import torch

# An input that calibration hardly stirred may be stirred later, so none counts as smaller than this share of the usual.
FLOOR = 0.25


def multipliers(input_magnitudes: torch.Tensor, weight_magnitudes: torch.Tensor, alpha: float) -> torch.Tensor:
    """For each input. At alpha 1 all inputs reach alike, and at 0 all columns of the weight do."""
    factors = _floored(weight_magnitudes) ** (1 - alpha) / _floored(input_magnitudes) ** alpha
    return factors / factors.median()


def _floored(magnitudes: torch.Tensor) -> torch.Tensor:
    stirred = magnitudes[magnitudes > 0]
    return magnitudes.clamp(min=FLOOR * float(stirred.median())) if len(stirred) else torch.ones_like(magnitudes)
