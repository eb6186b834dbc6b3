"""How much the model's output depends on each token and each output of every layer: what `best` knows beforehand."""

from dataclasses import dataclass
from typing import Any

import torch

from ....algorithms.outputs import OutputCurvature
from ....configuration.weight_spec import WeightSpec
from ...calibration.samples import observe_gradients
from ...model.targets import Target
from ...ranks import Ranks
from ...resume.journal import Tensors


@dataclass
class Influence:
    tokens: torch.Tensor  # [samples, length]: the squared norm of each token's gradient, times the weights' variance
    curvature: list[torch.Tensor]  # The bands of an `OutputCurvature`.

    @classmethod
    def read(cls, tensors: Tensors, target: Target) -> "Influence | None":
        if (tokens := tensors.get(f"{target.name}/tokens")) is None:
            return None
        bands = [tensors[name] for name in sorted(tensors) if name.startswith(f"{target.name}/band")]
        return cls(tokens.to(target.device), [band.to(target.device) for band in bands])


class _Observer:
    def __init__(self, target: Target, samples: list[torch.Tensor]) -> None:
        self.curvature = OutputCurvature(target.outputs, target.device)
        self.tokens = torch.zeros(len(samples), max(map(len, samples)))
        self.norms: list[torch.Tensor] = []  # One for each product on the present sample.
        self.is_irregular = False

    def add_product(self, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        self.curvature.add(of_outputs)
        self.norms.append(of_outputs.square().sum(1).cpu())

    def add_lookup(self, ids: torch.Tensor, of_rows: torch.Tensor) -> None:
        """Only products count."""

    def end_sample(self, index: int, length: int) -> None:
        if [len(each) for each in self.norms] == [length]:
            self.tokens[index, :length] = self.norms[0]
        else:
            self.is_irregular = True
        self.norms.clear()


def measure_influence(
    model: Any, spec: WeightSpec, targets: list[Target], samples: list[torch.Tensor], ranks: Ranks
) -> Tensors:
    """Leaves out experts, and any other layer that is not given each token just once."""
    assert spec.calibration
    targets = [target for target in targets if not target.stacked and not target.is_embedding]
    observers = {target.observed[0]: _Observer(target, samples) for target in targets}
    for index in observe_gradients(
        model, samples, observers, ranks, spec.calibration.seed, "what the output depends on"
    ):
        for observer in observers.values():
            observer.end_sample(index, len(samples[index]))

    tensors = {}
    for target in targets:
        seen = observers.pop(target.observed[0])
        if ranks.total(seen.is_irregular) or not (ranks.sum_(seen.tokens).isfinite().all() and seen.tokens.any()):
            continue
        tensors[f"{target.name}/tokens"] = seen.tokens * target.floats()[0].float().square().mean().cpu()
        for index, band in enumerate(seen.curvature.bands):
            ranks.sum_(band.lower)
            band.tokens = int(ranks.total(band.tokens))
            tensors[f"{target.name}/band{index:04}"] = band.matrix().cpu()
    return tensors
