"""One block of a model, as a method sees it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import nn

from ...algorithms.hessian import Hessian
from ...nn.observed import ObservedMatrix, StopForward
from ...weight import QuantizedWeight, Scheme
from ..methods.folds import Fold
from ..model.targets import Target
from ..offload.heap import trim_heap
from ..ranks import Ranks
from .replay import BlockCall

# What a method yields for each target of a block: a weight for each expert, or None for one that is left to be rounded
# to nearest. The target is quantized in the model by the time that the method goes on.
Solutions = Iterator[tuple[Target, list[QuantizedWeight | None]]]


@dataclass(eq=False)
class Inputs:
    """What some matrices are all given."""

    users: list[tuple[Target, ObservedMatrix]]
    hessian: torch.Tensor

    @property
    def work(self) -> float:
        return len(self.hessian) ** 2 * (len(self.hessian) / 10 + sum(matrix.outputs for _, matrix in self.users))


@dataclass
class Block:
    module: nn.Module
    schemes: dict[Target, Scheme]  # Its targets that are to be quantized. They start as float, and observed.
    calls: list[BlockCall]  # This rank's share of the batches, as they come from the quantized blocks before.
    ranks: Ranks
    shrinkage: float  # How far, at least, to distrust the correlations that the text shows.
    dtype: torch.dtype  # What its norms and biases will be stored as.
    folds: list[Fold] = field(default_factory=list)
    # For the report: why a target got less than the method's all, if not because no token reached it.
    reasons: dict[Target, str] = field(default_factory=dict)

    def gather(
        self, targets: Sequence[Target], token_weights: dict[Target, torch.Tensor] | None = None
    ) -> list[Inputs]:
        """Over all ranks, in the order of first use. `token_weights` are [samples, length]."""
        users = [(target, matrix) for target in targets for matrix in target.observed]
        weights = {target.observed[0]: table for target, table in (token_weights or {}).items()}
        own = self._own_hessians([matrix for _, matrix in users], weights)
        trim_heap()
        gathered = []
        for indices in dict.fromkeys(indices for keys in self.ranks.gather(list(own)) for indices in keys):
            hessian = own.pop(indices, None) or Hessian(users[indices[0]][1].inputs, targets[0].device)
            self.ranks.sum_(hessian.lower)
            hessian.tokens = int(self.ranks.total(hessian.tokens))
            shrinkage = max(self.shrinkage, hessian.shrinkage_for_few_tokens())
            gathered.append(Inputs([users[index] for index in indices], hessian.matrix(shrinkage)))
        return gathered

    def solve(
        self, targets: Sequence[Target], gathered: list[Inputs], quantize: Callable[[Inputs], list[QuantizedWeight]]
    ) -> Solutions:
        """`quantize` gives a weight for each user of the inputs."""
        results = self.ranks.share(gathered, [inputs.work for inputs in gathered], quantize)
        matrices = (matrix for inputs in gathered for _, matrix in inputs.users)
        solved = dict(zip(matrices, chain(*results), strict=True))
        for target in targets:
            yield target, [solved.get(matrix) for matrix in target.observed]

    def _own_hessians(
        self, matrices: list[ObservedMatrix], weights: dict[ObservedMatrix, torch.Tensor]
    ) -> dict[tuple[int, ...], Hessian]:
        """By the indices of the matrices that are given the very same tensor."""
        hessians: dict[ObservedMatrix, Hessian] = {}
        last_input, last_hessian = None, None

        def record(matrix: ObservedMatrix, x: torch.Tensor) -> None:
            nonlocal last_input, last_hessian
            if not (last_hessian and x is last_input and hessians.setdefault(matrix, last_hessian) is last_hessian):
                if matrix not in hessians:
                    hessians[matrix] = Hessian(matrix.inputs, matrix.device)
                last_input, last_hessian = x, hessians[matrix]
                last_hessian.add(x, call.batch.select(weights[matrix]) if matrix in weights else None)
            unseen.discard(matrix)
            if not unseen:
                raise StopForward  # The last product, a quarter of a block's work, is of no use here.

        for matrix in matrices:
            matrix.on_input = record
        for call in self.calls:
            unseen = set(matrices)
            with contextlib.suppress(StopForward):
                call()
        sharing: dict[Hessian, list[int]] = {hessian: [] for hessian in hessians.values() if hessian.tokens}
        for index, matrix in enumerate(matrices):
            matrix.on_input = None
            if hessians.get(matrix) in sharing:
                sharing[hessians[matrix]].append(index)
        return {tuple(indices): hessian for hessian, indices in sharing.items()}
