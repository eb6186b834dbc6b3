"""How much the model's output depends on each token and each output of every layer: what `best` knows beforehand."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....algorithms.outputs import OutputCurvature
from ...calibration.gradients import backpropagate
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


def measure_influence(
    model: Any, targets: list[Target], samples: list[torch.Tensor], ranks: Ranks, seed: int
) -> Tensors:
    """Leaves out experts, and any other layer that is not given each token just once."""
    targets = [target for target in targets if not target.stacked and not target.is_embedding]
    curvatures = {target: OutputCurvature(target.outputs, target.device) for target in targets}
    tokens = {target: torch.zeros(len(samples), max(map(len, samples))) for target in targets}
    seen: dict[Target, list[torch.Tensor]] = {target: [] for target in targets}
    irregular = set()

    def record(target: Target, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        curvatures[target].add(of_outputs)
        seen[target].append(of_outputs.square().sum(1).cpu())

    for target in targets:
        target.observed[0].on_gradient = partial(record, target)
    for index in backpropagate(model, samples, ranks, seed, "what the output depends on"):
        for target, norms in seen.items():
            if [len(each) for each in norms] == [len(samples[index])]:
                tokens[target][index, : len(norms[0])] = norms[0]
            else:
                irregular.add(target)
            norms.clear()

    tensors = {}
    for target in targets:
        target.observed[0].on_gradient = None
        curvature = curvatures.pop(target)
        if ranks.total(target in irregular) or not (
            ranks.sum_(tokens[target]).isfinite().all() and tokens[target].any()
        ):
            continue
        tensors[f"{target.name}/tokens"] = tokens[target] * target.floats()[0].float().square().mean().cpu()
        for index, band in enumerate(curvature.bands):
            ranks.sum_(band.lower)
            band.tokens = int(ranks.total(band.tokens))
            tensors[f"{target.name}/band{index:04}"] = band.matrix().cpu()
    return tensors
