"""Rounding the embeddings and the head, which other tools leave float. A small model's head is half of each step."""

from typing import Any

import torch

from ...algorithms.gptq import GptqOptions, gptq
from ...algorithms.hessian import Hessian
from ...algorithms.rtn import round_to_nearest
from ...checkpoint.report import LayerRecord
from ...configuration.weight_spec import Method
from ...weight import QuantizedWeight, Rounding, Scheme
from ..checks import naming
from ..model.probe import probe
from ..model.targets import Target

SCHEME = Scheme(8, 128, True)


@torch.no_grad()
def round_embeddings(model: Any, targets: list[Target], rounding: Rounding) -> dict[Target, LayerRecord]:
    """All but `targets` is float32 or packed. Returns the records of those that it rounded."""
    probe(model, targets)
    records = {}
    for target in targets:
        if target.why_float:
            target.release(torch.float32)
            continue
        target.observe()
        with naming(target):
            weight, method, note = round_embedding(target, SCHEME.fitted(target.inputs), torch.float16)
        target.hold([target.pack(weight, rounding)], torch.float32)
        records[target] = LayerRecord(target.name, str(weight.scheme), method, note or "it was stored as float")
    return records


def round_embedding(
    target: Target, scheme: Scheme, scale_dtype: torch.dtype
) -> tuple[QuantizedWeight, str, str | None]:
    """The weight, its method, and why."""
    if target.outlying_inputs is None:  # Any more work would gain next to nothing.
        return round_to_nearest(target.floats()[0], scheme, scale_dtype), str(Method.RTN), None
    # A few tokens are enough to show the outlying inputs, whose error the other weights then cancel.
    hessian = Hessian(target.inputs, target.device)
    hessian.add(target.outlying_inputs)
    weight = gptq(target.floats()[0], hessian.matrix(), scheme, scale_dtype, GptqOptions(search=False))
    return weight, str(Method.GPTQ), "its inputs have extreme outliers"
