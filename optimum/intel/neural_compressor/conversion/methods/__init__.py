"""The tables of methods."""

from collections.abc import Callable

import torch

from ...algorithms.autoround import import_auto_round
from ...algorithms.hqq import hqq
from ...algorithms.rtn import round_to_nearest
from ...configuration.weight_spec import Method, WeightSpec
from ...weight import QuantizedWeight, Scheme
from ..calibration.block import Block, Solutions
from .autoround import autoround
from .best.solver import best
from .gptq import gptq_block
from .scaling import awq, teq

# Those that see a block and its calibration inputs.
BLOCK_METHODS: dict[Method, Callable[[Block, WeightSpec], Solutions]] = {
    Method.GPTQ: gptq_block,
    Method.AWQ: awq,
    Method.TEQ: teq,
    Method.AUTOROUND: autoround,
    Method.BEST: best,
}
# Those that see one weight.
WEIGHT_METHODS: dict[Method, Callable[[torch.Tensor, Scheme, WeightSpec], QuantizedWeight]] = {
    Method.RTN: lambda values, scheme, spec: round_to_nearest(values, scheme, spec.scale_dtype, spec.search),
    Method.HQQ: lambda values, scheme, spec: hqq(values, scheme, spec.scale_dtype, spec.options),  # type: ignore[arg-type]
}
# Each raises if its method can't run, before long work.
CHECKS: dict[Method, Callable[[], object]] = {Method.AUTOROUND: import_auto_round}


def folds_scales(spec: WeightSpec) -> bool:
    return getattr(spec.options, "scale", spec.method in (Method.TEQ, Method.BEST))
