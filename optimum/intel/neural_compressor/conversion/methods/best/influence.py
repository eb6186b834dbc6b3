"""How much the model's output depends on each token and each output of every layer: what `best` knows beforehand."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....algorithms.outputs import OutputCurvature
from ...calibration.gradients import backpropagate
from ...model.targets import Site
from ...ranks import Team
from ...resume.journal import Tensors


@dataclass
class Influence:
    tokens: torch.Tensor  # [samples, length]: the squared norm of each token's gradient, times the weights' variance
    curvature: list[torch.Tensor]  # The bands of an `OutputCurvature`.

    @classmethod
    def read(cls, tensors: Tensors, site: Site) -> "Influence | None":
        if (tokens := tensors.get(f"{site.name}/tokens")) is None:
            return None
        bands = [tensors[name] for name in sorted(tensors) if name.startswith(f"{site.name}/band")]
        return cls(tokens.to(site.device), [band.to(site.device) for band in bands])


def measure_influence(model: Any, sites: list[Site], samples: list[torch.Tensor], team: Team, seed: int) -> Tensors:
    """Leaves out experts, and any other layer that is not given each token just once."""
    sites = [site for site in sites if not site.stacked and not site.is_embedding]
    curvatures = {site: OutputCurvature(site.outputs, site.device) for site in sites}
    tokens = {site: torch.zeros(len(samples), max(map(len, samples))) for site in sites}
    seen: dict[Site, list[torch.Tensor]] = {site: [] for site in sites}
    irregular = set()

    def record(site: Site, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        curvatures[site].add(of_outputs)
        seen[site].append(of_outputs.square().sum(1).cpu())

    for site in sites:
        site.watched[0].on_gradient = partial(record, site)
    for index in backpropagate(model, samples, team, seed, "what the output depends on"):
        for site, norms in seen.items():
            if [len(each) for each in norms] == [len(samples[index])]:
                tokens[site][index, : len(norms[0])] = norms[0]
            else:
                irregular.add(site)
            norms.clear()

    tensors = {}
    for site in sites:
        site.watched[0].on_gradient = None
        curvature = curvatures.pop(site)
        if team.total(site in irregular) or not (team.sum_(tokens[site]).isfinite().all() and tokens[site].any()):
            continue
        tensors[f"{site.name}/tokens"] = tokens[site] * site.floats()[0].float().square().mean().cpu()
        for index, band in enumerate(curvature.bands):
            team.sum_(band.lower)
            band.tokens = int(team.total(band.tokens))
            tensors[f"{site.name}/band{index:04}"] = band.matrix().cpu()
    return tensors
