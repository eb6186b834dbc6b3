"""The tables of methods."""

from collections.abc import Callable

import torch

from ...algorithms.autoround import import_auto_round
from ...algorithms.hqq import hqq
from ...algorithms.rtn import round_to_nearest
from ...configuration.recipe import Method, Recipe
from ...weight import QuantizedWeight, Scheme
from ..calibration.block import Block, Solutions
from .autoround import autoround
from .best.solver import best
from .gptq import gptq_block
from .scaling import awq, teq

# Those that see a block and its calibration inputs.
BLOCK_METHODS: dict[Method, Callable[[Block, Recipe], Solutions]] = {
    Method.GPTQ: gptq_block,
    Method.AWQ: awq,
    Method.TEQ: teq,
    Method.AUTOROUND: autoround,
    Method.BEST: best,
}
# Those that see one weight.
WEIGHT_METHODS: dict[Method, Callable[[torch.Tensor, Scheme, Recipe], QuantizedWeight]] = {
    Method.RTN: lambda values, scheme, recipe: round_to_nearest(values, scheme, recipe.scale_dtype, recipe.search),
    Method.HQQ: lambda values, scheme, recipe: hqq(values, scheme, recipe.scale_dtype, recipe.options),  # type: ignore[arg-type]
}
# Each raises if its method can't run, before long work.
CHECKS: dict[Method, Callable[[], object]] = {Method.AUTOROUND: import_auto_round}


def folds_scales(recipe: Recipe) -> bool:
    return getattr(recipe.options, "scale", recipe.method in (Method.TEQ, Method.BEST))
