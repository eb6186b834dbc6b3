"""A finished block, in the form that the journal keeps."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...checkpoint.tensors import from_tensors, to_tensors
from ...kernels.matrix import FetchedMatrix, Matrix
from ...weight import QuantizedWeight, Scheme
from ..model.targets import Target
from .journal import Tensors

PARAMETER = "parameter/"


@dataclass
class TargetResult:
    target: Target
    weights: list[QuantizedWeight]
    method: str
    note: str | None


@dataclass
class BlockResult:
    targets: list[TargetResult]
    parameters: Tensors  # The norms and biases that scales were folded into, by their names in the block.

    def tensors(self) -> Tensors:
        tensors = {PARAMETER + name: values for name, values in self.parameters.items()}
        for finished in self.targets:
            facts = json.dumps([finished.method, finished.note]).encode()
            tensors[f"{finished.target.name}/facts"] = torch.tensor(list(facts), dtype=torch.uint8)
            for index, weight in enumerate(finished.weights):
                tensors |= {f"{finished.target.name}/{index}/{name}": part for name, part in to_tensors(weight).items()}
        return tensors

    @classmethod
    def read(cls, tensors: Tensors, schemes: dict[Target, Scheme]) -> "BlockResult":
        def weight(target: Target, index: int) -> QuantizedWeight:
            prefix = f"{target.name}/{index}/"
            return from_tensors(lambda name: tensors[prefix + name], schemes[target], target.outputs, target.inputs)

        targets = [
            TargetResult(
                target,
                [weight(target, index) for index in range(len(target.observed))],
                *json.loads(bytes(tensors[f"{target.name}/facts"].tolist())),
            )
            for target in schemes
        ]
        return cls(
            targets, {name.removeprefix(PARAMETER): tensors[name] for name in tensors if name.startswith(PARAMETER)}
        )


class DiskOffloadedMatrix(FetchedMatrix):
    """A finished weight that waits on disk. Only a model that runs a block more than once still calls it."""

    def __init__(self, fetch: Callable[[], Matrix], target: Target) -> None:
        super().__init__(fetch, target.outputs, target.inputs, target.device)
