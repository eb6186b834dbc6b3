"""AutoRound: a block's roundings are tuned until its outputs are close to those of the float block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from ...algorithms.autoround import AutoRoundOptions, Descent, TunableRounding
from ...algorithms.rtn import round_to_nearest
from ...configuration.weight_spec import WeightSpec
from ...kernels.matrix import Matrix
from ...weight import QuantizedWeight
from ..calibration.block import Block, Solutions
from ..calibration.replay import BlockCall
from ..checks import naming
from ..model.targets import Target

Values = Callable[[], torch.Tensor]


def autoround(block: Block, spec: WeightSpec) -> Solutions:
    expected = _FloatOutputs(block)
    nearest: dict[Target, list[QuantizedWeight]] = {}
    roundings: dict[Target, list[TunableRounding]] = {}
    for target, scheme in block.schemes.items():
        with naming(target):
            nearest[target] = [round_to_nearest(one, scheme, spec.scale_dtype, spec.search) for one in target.floats()]
        roundings[target] = [TunableRounding(one, scheme, spec.scale_dtype) for one in target.floats()]
    solved: dict[Target, list[QuantizedWeight | None]] = {target: [None] * len(nearest[target]) for target in nearest}

    untuned_error = _error(block, expected, nearest)
    reached = _tune(block, spec, expected, roundings, untuned_error) if untuned_error > 0 else set()
    tuned = {target: [one.result() if one in reached else None for one in roundings[target]] for target in roundings}
    whole = {key: [one or plain for one, plain in zip(tuned[key], nearest[key], strict=True)] for key in tuned}
    if _error(block, expected, whole) < untuned_error:
        solved = tuned
    elif block.ranks.total(len(block.calls)):
        block.reasons |= dict.fromkeys(solved, "tuning did not lower the error of its block")
    yield from solved.items()


class _FloatOutputs:
    """The float block's outputs. They are as large as its inputs, so where those are on disk, none is kept."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.kept = [None if call.on_disk else _output(call) for call in block.calls]

    def __getitem__(self, index: int) -> torch.Tensor:
        kept = self.kept[index]
        return _output(self.block.calls[index]) if kept is None else kept


def _error(block: Block, expected: _FloatOutputs, weights: dict[Target, list[QuantizedWeight]]) -> float:
    """The mean squared error of a batch, over all ranks."""
    values = {target: [weight.dequantize for weight in weights[target]] for target in weights}
    total = sum(float(_loss(block, expected[index], index, values)) for index in range(len(block.calls)))
    return block.ranks.total(total) / max(1, block.ranks.total(len(block.calls)))


def _tune(
    block: Block,
    spec: WeightSpec,
    expected: _FloatOutputs,
    roundings: dict[Target, list[TunableRounding]],
    usual_error: float,
) -> set[TunableRounding]:
    """Returns those that some token reached. Each rank adds the gradients of its own batches to every step."""
    options = spec.options
    assert spec.calibration and isinstance(options, AutoRoundOptions)
    flat = [rounding for target in roundings for rounding in roundings[target]]
    values = {target: [rounding.values for rounding in roundings[target]] for target in roundings}
    descent = Descent(flat, options)
    reached: set[TunableRounding] = set()
    order = _shuffled_for_ever(len(block.calls), spec.calibration.seed)
    for _ in range(options.steps):
        for _, index in zip(range(options.batches_a_step), order, strict=False):
            output = expected[index]
            with torch.enable_grad():
                # Near 1, so that the gradients of 16-bit scales neither vanish nor overflow.
                loss = _loss(block, output, index, values) / usual_error
            if loss.requires_grad:
                loss.backward(inputs=descent.parameters)
        for parameter in descent.parameters:
            parameter.grad = block.ranks.sum_(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        reached.update(one for one in flat if one not in reached and one.nudges.grad.any())  # type: ignore[union-attr]
        descent.step()
    return reached


def _shuffled_for_ever(count: int, seed: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while count:
        yield from torch.randperm(count, generator=generator).tolist()


def _loss(block: Block, output: torch.Tensor, index: int, values: dict[Target, list[Values]]) -> torch.Tensor:
    with _computing_with(values):
        return F.mse_loss(_output(block.calls[index]), output)


def _output(call: BlockCall) -> torch.Tensor:
    """The hidden states, which a block returns first."""
    return next(leaf for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor))


@contextmanager
def _computing_with(values: dict[Target, list[Values]]) -> Iterator[None]:
    for target in values:
        target.hold([_ComputedMatrix(one, target) for one in values[target]], torch.float32)
    try:
        yield
    finally:
        for target in values:
            target.hold(target.observed, torch.float32)


class _ComputedMatrix(Matrix):
    """Its values are made at each use, so an expert that gets no token costs nothing."""

    def __init__(self, values: Values, target: Target) -> None:
        self.values, self.outputs, self.inputs, self.device = values, target.outputs, target.inputs, target.device

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return F.linear(x, self.values(), bias)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self.values()[ids]

    def dequantize(self) -> torch.Tensor:
        return self.values()
