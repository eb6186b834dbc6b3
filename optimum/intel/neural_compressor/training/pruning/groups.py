"""Patterns. A group is what has a sparsity of its own: one layer, or the layers of one attention module.

It consists of units, which are ranked and pruned as a whole.
"""

from collections.abc import Callable, Sequence

import torch

from ...configuration.pruning_plan import Pattern
from ...nn.bundles import Bundle, Layer

REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}


class Blocks:
    """NxM, N:M and channels. The units of N:M are single weights, of which only some may go."""

    def __init__(self, layer: Layer, pattern: Pattern) -> None:
        self.name, self.layers, self.pattern = layer.name, [layer], pattern
        self.height = pattern.outputs or layer.outputs
        self.width = 1 if pattern.zeros else pattern.inputs or layer.inputs
        self.shape: tuple[int, ...] = (layer.outputs // self.height, layer.inputs // self.width)
        self.unit_size = self.height * self.width

    def reduce(self, matrices: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
        """From a value for each weight of each layer to one for each unit."""
        values = matrices[0]
        if self.height > 1:
            values = REDUCTIONS[reduction](values.unflatten(0, (-1, self.height)), 1)
        return REDUCTIONS[reduction](values.unflatten(1, (-1, self.width)), 2) if self.width > 1 else values

    def expand(self, units: torch.Tensor) -> list[torch.Tensor]:
        return [units[:, None, :, None].expand(-1, self.height, -1, self.width).flatten(2).flatten(0, 1)]

    def protect(self, scores: torch.Tensor) -> torch.Tensor:
        """Infinity for the units that the pattern keeps."""
        if not self.pattern.zeros:
            return scores
        runs = scores.unflatten(1, (-1, self.pattern.inputs))
        return runs.scatter(2, runs.argsort(dim=2, stable=True)[..., self.pattern.zeros :], torch.inf).flatten(1)


class Heads:
    def __init__(self, bundle: Bundle) -> None:
        self.name, self.layers, self.bundle = bundle.consumer.name, bundle.layers, bundle
        self.shape: tuple[int, ...] = (bundle.units,)
        self.unit_size = sum(layer.outputs * layer.inputs for layer in self.layers) // bundle.units

    def reduce(self, matrices: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
        runs = [*(runs for _, runs in self.bundle.producers), 1]
        parts = [
            matrix.reshape(count, self.bundle.units, -1).transpose(0, 1).flatten(1)
            for matrix, count in zip([*matrices[:-1], matrices[-1].T], runs, strict=True)
        ]
        return REDUCTIONS[reduction](torch.cat(parts, dim=1), 1)

    def expand(self, units: torch.Tensor) -> list[torch.Tensor]:
        def along(size: int, runs: int) -> torch.Tensor:
            return units.repeat_interleave(size // runs // len(units)).repeat(runs)

        rows = [along(layer.outputs, runs)[:, None].expand(-1, layer.inputs) for layer, runs in self.bundle.producers]
        return [*rows, along(self.bundle.consumer.inputs, 1).expand(self.bundle.consumer.outputs, -1)]

    def protect(self, scores: torch.Tensor) -> torch.Tensor:
        return scores


PruningGroup = Blocks | Heads
