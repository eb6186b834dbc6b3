"""GPTQ over one block."""

from functools import partial
from itertools import groupby

import torch

from ...algorithms.equalize import balance_scales
from ...algorithms.gptq import GptqOptions, Solver
from ...configuration.weight_spec import WeightSpec
from ...weight import QuantizedWeight
from ..calibration.block import Block, Inputs, Solutions
from ..checks import naming
from .scaling import fold_scales


def gptq_block(block: Block, spec: WeightSpec) -> Solutions:
    options = spec.options if isinstance(spec.options, GptqOptions) else GptqOptions()
    left = list(block.schemes)
    while left:
        gathered, ready = block.gather(left), left
        if options.scale and len(left) == len(block.schemes):
            fold_scales(block, gathered, lambda _, problem: balance_scales(problem))
        if options.sequential and gathered:
            ready = list(dict.fromkeys(target for target, _ in gathered[0].users))
            gathered = [inputs for inputs in gathered if inputs.users[0][0] in ready]
        yield from block.solve(ready, gathered, partial(_quantize, block, options, spec.scale_dtype))
        left = [target for target in left if target not in ready]


def _quantize(block: Block, options: GptqOptions, scale_dtype: torch.dtype, inputs: Inputs) -> list[QuantizedWeight]:
    weights = []
    with naming(inputs.users[0][0]):
        solver = Solver(inputs.hessian, options)
        # Layers such as q, k and v are solved as one, since each input costs a step however few the outputs.
        for scheme, users in groupby(inputs.users, key=lambda user: block.schemes[user[0]]):
            parts, first = [matrix.floats() for _, matrix in users], 0
            joined = solver.quantize(torch.cat(parts) if len(parts) > 1 else parts[0], scheme, scale_dtype)
            weights += [joined.select(slice(first, first := first + len(part))) for part in parts]
    return weights
