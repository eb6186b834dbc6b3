"""The second moments of a layer's inputs, which say what each weight's error costs."""

import torch

# A few tokens carry activations hundreds of times the usual size, and would be all that the statistics saw.
LARGEST_TOKEN, LARGEST_WEIGHTED = 3.0, 4.0  # times the median norm
BAND = 256
ENOUGH_TOKENS_PER_INPUT = 6


def capped(x: torch.Tensor, largest: float = LARGEST_TOKEN) -> torch.Tensor:
    """[tokens, width], with no token longer than `largest` times the median of those that are not zero."""
    if not len(x):
        return x
    norms = x.norm(dim=1, keepdim=True)
    return x * (largest * norms.where(norms != 0, torch.nan).nanmedian() / norms).clamp_(max=1).where(norms != 0, 0)


class Hessian:
    def __init__(self, inputs: int, device: torch.device | None = None) -> None:
        self.lower = torch.zeros(inputs, inputs, device=device)
        self.tokens = 0

    def add(self, x: torch.Tensor, weights: torch.Tensor | None = None) -> None:
        """[..., inputs], and how much each token counts."""
        x = x.reshape(-1, x.shape[-1]).float()
        self.add_as_given(capped(x) if weights is None else capped(x * weights.sqrt()[:, None], LARGEST_WEIGHTED))

    def add_as_given(self, x: torch.Tensor) -> None:
        """[tokens, inputs]"""
        for first in range(0, x.shape[1], BAND):  # It is symmetric, so half of the products are enough.
            last = first + BAND
            self.lower[first:last, :last].addmm_(x[:, first:last].T, x[:, :last])
        self.tokens += int(x.norm(dim=1).count_nonzero())  # Some mixtures send an expert zeros, not nothing.

    def shrinkage_for_few_tokens(self) -> float:
        """Few tokens for each input show correlations that other text lacks, and GPTQ would rely on them."""
        return max(0, len(self.lower) / max(self.tokens, 1) - 1 / ENOUGH_TOKENS_PER_INPUT) ** 0.5

    def matrix(self, shrinkage: float = 0) -> torch.Tensor:
        """[inputs, inputs], with the diagonal larger by the share `shrinkage`."""
        matrix = self.lower.tril(-1).T.contiguous()
        matrix += self.lower.tril_()
        matrix.diagonal().mul_(1 + shrinkage)
        return matrix.div_(max(self.tokens, 1))
