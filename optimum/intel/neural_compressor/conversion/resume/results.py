"""A finished block, in the form that the journal keeps."""

import json
from typing import NamedTuple

import torch

from ...checkpoint.tensors import from_tensors, to_tensors
from ...weight import QuantizedWeight, Scheme
from ..model.targets import Target
from .journal import Tensors

PARAMETER = "parameter/"


class Result(NamedTuple):
    weights: list[QuantizedWeight]  # One for each expert.
    method: str
    note: str | None


def make_entry(results: dict[Target, Result], parameters: Tensors) -> Tensors:
    """`parameters` are the norms and biases that scales were folded into, by their names in the block."""
    entry = {PARAMETER + name: values for name, values in parameters.items()}
    for target, (weights, *facts) in results.items():
        entry[f"{target.name}/facts"] = torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)
        for index, weight in enumerate(weights):
            entry |= {f"{target.name}/{index}/{name}": part for name, part in to_tensors(weight).items()}
    return entry


def read_parameters(entry: Tensors) -> Tensors:
    return {name.removeprefix(PARAMETER): values for name, values in entry.items() if name.startswith(PARAMETER)}


def read_result(entry: Tensors, target: Target, scheme: Scheme) -> Result:
    def weight(index: int) -> QuantizedWeight:
        return from_tensors(lambda name: entry[f"{target.name}/{index}/{name}"], scheme, target.outputs, target.inputs)

    facts = json.loads(bytes(entry[f"{target.name}/facts"].tolist()))
    return Result(list(map(weight, range(len(target.observed)))), *facts)
