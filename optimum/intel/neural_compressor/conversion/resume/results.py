"""A finished block, in the form that the journal keeps."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...checkpoint.tensors import from_tensors, to_tensors
from ...kernels.matrix import FetchedMatrix, Matrix
from ...weight import QuantizedWeight, Scheme
from ..model.targets import Site
from .journal import Tensors

PARAMETER = "parameter/"


@dataclass
class Finished:
    site: Site
    weights: list[QuantizedWeight]
    method: str
    note: str | None


@dataclass
class Piece:
    sites: list[Finished]
    parameters: Tensors  # The norms and biases that scales were folded into, by their names in the block.

    def tensors(self) -> Tensors:
        tensors = {PARAMETER + name: values for name, values in self.parameters.items()}
        for finished in self.sites:
            facts = json.dumps([finished.method, finished.note]).encode()
            tensors[f"{finished.site.name}/facts"] = torch.tensor(list(facts), dtype=torch.uint8)
            for index, weight in enumerate(finished.weights):
                tensors |= {f"{finished.site.name}/{index}/{name}": part for name, part in to_tensors(weight).items()}
        return tensors

    @classmethod
    def read(cls, tensors: Tensors, schemes: dict[Site, Scheme]) -> "Piece":
        def weight(site: Site, index: int) -> QuantizedWeight:
            prefix = f"{site.name}/{index}/"
            return from_tensors(lambda name: tensors[prefix + name], schemes[site], site.outputs, site.inputs)

        sites = [
            Finished(
                site,
                [weight(site, index) for index in range(len(site.watched))],
                *json.loads(bytes(tensors[f"{site.name}/facts"].tolist())),
            )
            for site in schemes
        ]
        return cls(
            sites, {name.removeprefix(PARAMETER): tensors[name] for name in tensors if name.startswith(PARAMETER)}
        )


class ShelvedMatrix(FetchedMatrix):
    """A finished weight that waits on disk. Only a model that runs a block more than once still calls it."""

    def __init__(self, fetch: Callable[[], Matrix], site: Site) -> None:
        super().__init__(fetch, site.outputs, site.inputs, site.device)
