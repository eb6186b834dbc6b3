"""A checked request for int8 weights and activations."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..kernels.devices import CPU
from .criteria import AccuracyCriterion, TuningCriterion
from .op_rules import OpRule

DEFAULT_ALPHAS = (0.5, 0.65, 0.8, 0.9)


@dataclass(frozen=True)
class Int8Spec:
    static: bool | None  # None: where there is data.
    rules: tuple[OpRule, ...] = ()
    # SmoothQuant's candidates, of which each layer takes the best. Empty: no smoothing. None: ours to decide.
    alphas: tuple[float, ...] | None = None
    max_samples: int | None = None
    example_inputs: Any = field(default=None, repr=False)
    accuracy: AccuracyCriterion = field(default_factory=AccuracyCriterion)
    tuning: TuningCriterion = field(default_factory=TuningCriterion)
    conservative: bool = False  # Tuning starts from the most precise model, and not from the fastest.
    device: torch.device = CPU  # The GPU that computes. The CPU stands for the model's own device.
