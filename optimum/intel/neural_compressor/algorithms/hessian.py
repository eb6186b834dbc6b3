"""The second moments of a layer's inputs, which say what each weight's error costs."""

import torch

# A few tokens carry activations hundreds of times the usual size, and would be all that the statistics saw.
LARGEST_TOKEN = 3.0  # times the median norm
BAND = 256


def capped(x: torch.Tensor, largest: float = LARGEST_TOKEN) -> torch.Tensor:
    """[tokens, width], with no token longer than `largest` times the median of those that are not zero."""
    norms = x.norm(dim=1, keepdim=True)
    return x * (largest * norms.where(norms != 0, torch.nan).nanmedian() / norms).clamp_(max=1).where(norms != 0, 0)


class Hessian:
    def __init__(self, inputs: int) -> None:
        self.lower = torch.zeros(inputs, inputs)
        self.tokens = 0

    def add(self, x: torch.Tensor) -> None:
        """[..., inputs]"""
        x = x.reshape(-1, x.shape[-1]).float()
        # Some mixtures send an expert zeros, not nothing.
        if not (tokens := int(x.norm(dim=1).count_nonzero())):
            return
        x = capped(x)
        for first in range(0, x.shape[1], BAND):  # It is symmetric, so half of the products are enough.
            last = first + BAND
            self.lower[first:last, :last].addmm_(x[:, first:last].T, x[:, :last])
        self.tokens += tokens

    def matrix(self, shrinkage: float = 0) -> torch.Tensor:
        """[inputs, inputs], with the diagonal larger by the share `shrinkage`."""
        matrix = self.lower.tril(-1).T.contiguous()
        matrix += self.lower.tril_()
        matrix.diagonal().mul_(1 + shrinkage)
        return matrix.div_(self.tokens)
