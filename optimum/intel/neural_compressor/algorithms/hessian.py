"""The second moments of a layer's inputs, which say what each weight's error costs."""

import torch

# A few tokens carry activations hundreds of times the usual size, and would be all that the statistics saw.
LARGEST_TOKEN = 3.0  # times the median norm
BAND = 256


class Hessian:
    def __init__(self, inputs: int) -> None:
        self._lower = torch.zeros(inputs, inputs)
        self.tokens = 0

    def add(self, x: torch.Tensor) -> None:
        """[..., inputs]"""
        x = x.reshape(-1, x.shape[-1]).float()
        norms = x.norm(dim=1, keepdim=True)
        x, norms = x[norms[:, 0] != 0], norms[norms[:, 0] != 0]  # Some mixtures send an expert zeros, not nothing.
        if not len(x):
            return
        x *= (LARGEST_TOKEN * norms.median() / norms).clamp_(max=1)
        for first in range(0, x.shape[1], BAND):  # It is symmetric, so half of the products are enough.
            last = first + BAND
            self._lower[first:last, :last].addmm_(x[:, first:last].T, x[:, :last])
        self.tokens += len(x)

    def matrix(self, shrinkage: float = 0) -> torch.Tensor:
        """[inputs, inputs], with the diagonal larger by the share `shrinkage`."""
        below = self._lower.tril(-1)
        return (below + below.T + torch.diag(self._lower.diagonal() * (1 + shrinkage))) / self.tokens
