"""SmoothQuant (Xiao et al., 2022): moves the range of large inputs into the weights, which are easier to round."""

from collections.abc import Callable, Sequence

import torch

# An input that calibration hardly stirred may be stirred later, so none counts as smaller than this share of the usual.
FLOOR = 0.25


def multipliers(input_magnitudes: torch.Tensor, weight_magnitudes: torch.Tensor, alpha: float) -> torch.Tensor:
    """For each input. At alpha 1 all inputs reach alike, and at 0 all columns of the weight do."""
    factors = _floored(weight_magnitudes) ** (1 - alpha) / _floored(input_magnitudes) ** alpha
    return factors / factors.median()


def search(
    input_magnitudes: torch.Tensor,
    weight_magnitudes: torch.Tensor,
    alphas: Sequence[float | None],
    error: Callable[[torch.Tensor | None], float],
) -> tuple[float | None, torch.Tensor | None]:
    """The alpha whose multipliers give the least `error`, and those. An alpha of None stands for no smoothing."""
    candidates = [(a, None if a is None else multipliers(input_magnitudes, weight_magnitudes, a)) for a in alphas]
    return candidates[0] if len(candidates) == 1 else min(candidates, key=lambda candidate: error(candidate[1]))


def _floored(magnitudes: torch.Tensor) -> torch.Tensor:
    stirred = magnitudes[magnitudes > 0]
    return magnitudes.clamp(min=FLOOR * float(stirred.median())) if len(stirred) else torch.ones_like(magnitudes)
