"""Undoes the channel scales that a method folded into a weight, so that only its rounding error is left."""

from dataclasses import dataclass

import torch

ROUNDS = 6
# A fit must explain this many times what as many free numbers explain of pure noise.
EVIDENCE = 3
# Below this correlation with its original, a weight or one of its channels tells nothing of a scale.
LEAST_CORRELATION = 0.5


@dataclass(frozen=True)
class FoldedScales:
    """quantized ≈ diag(rows) · original · diag(columns)"""

    rows: torch.Tensor
    columns: torch.Tensor

    def remove(self, quantized: torch.Tensor, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """`quantized` holds the given rows."""
        return (quantized / self.columns).div_(self.rows[rows][..., None])


def fit_scales(quantized: torch.Tensor, original: torch.Tensor) -> FoldedScales | None:
    """By alternating least squares. None if no scales make one weight resemble the other."""
    unscaled = FoldedScales(torch.ones(len(original)), torch.ones(original.shape[1]))
    plain_error = torch.dist(quantized, original) ** 2
    if plain_error == 0:
        return unscaled
    products, squares = quantized * original, original.square()
    row_norms, column_norms = quantized.norm(dim=1), quantized.norm(dim=0)
    rows, columns = unscaled.rows, unscaled.columns
    for _ in range(ROUNDS):
        columns, column_correlations = _regress(rows @ products, rows.square() @ squares, column_norms)
        rows, row_correlations = _regress(products @ columns, squares @ columns.square(), row_norms)
    del products, squares
    error = (original * columns).mul_(rows[:, None]).sub_(quantized).square_().sum()
    if error > (1 - LEAST_CORRELATION**2) * row_norms.square().sum():
        return None
    if error > plain_error * (1 - EVIDENCE * sum(original.shape) / original.numel()):
        return unscaled
    return FoldedScales(_trusted(rows, row_correlations), _trusted(columns, column_correlations))


def _regress(products: torch.Tensor, squares: torch.Tensor, norms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's slope and correlation: zero for a channel of zeros."""
    return (products / squares).nan_to_num(0, 0, 0), (products / (squares.sqrt() * norms)).nan_to_num(0, 0, 0).abs()


def _trusted(scales: torch.Tensor, correlations: torch.Tensor) -> torch.Tensor:
    """A channel that was rounded away fits a scale near zero, and dividing by that would magnify noise."""
    known = correlations >= LEAST_CORRELATION
    return scales.where(known, scales[known].median()) if known.any() else torch.ones_like(scales)
