"""Putting quantized slices of outputs together."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..weight import QuantizedWeight


def join(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    zero_points = [part.zero_points for part in parts if part.zero_points is not None]
    return replace(
        parts[0],
        words=torch.cat([part.words for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zero_points=torch.cat(zero_points) if zero_points else None,
    )
