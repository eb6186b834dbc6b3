"""AutoRound (Cheng and others, 2023), by the quantizers and the optimizer of the auto-round package.

Signed gradient descent moves each weight by up to half a step before it is rounded, and narrows each group's range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from ..weight import QuantizedWeight, Scheme


@dataclass(frozen=True)
class AutoRoundOptions:
    steps: int = 200
    learning_rate: float | None = None  # Of the roundings. None: 1 / steps.
    range_learning_rate: float | None = None  # Of the groups' ranges. None: as the roundings'.
    batches_a_step: int = 1


def import_auto_round() -> SimpleNamespace:
    """Late, since it is optional, and patches Transformers."""
    try:
        from auto_round.algorithms.quantization.sign_round.sign_sgd import SignSGD
        from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
    except ImportError as error:
        raise ImportError(
            f"The method autoround needs the auto-round package, version 0.16 ({error}): "
            "pip install 'auto-round==0.16.*'"
        ) from error
    return SimpleNamespace(optimizer=SignSGD, symmetric=quant_tensor_sym, asymmetric=quant_tensor_asym)


class TunableRounding:
    """One weight [outputs, inputs], and what is tuned about its rounding."""

    def __init__(self, weight: torch.Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> None:
        self.scheme, self.scale_dtype, self.outputs = scheme, scale_dtype, len(weight)
        self.groups = weight.float().reshape(len(weight) * scheme.groups(weight.shape[1]), -1)
        self.low, self.high = self.groups.amin(1).clamp(max=0), self.groups.amax(1).clamp(min=0)
        self.nudges = torch.zeros_like(self.groups, requires_grad=True)
        # Of `low` and of `high`.
        self.range_shares = torch.ones(2, len(self.groups), requires_grad=True, device=weight.device)
        package = import_auto_round()
        self.quantizer = package.symmetric if scheme.symmetric else package.asymmetric

    def values(self) -> torch.Tensor:
        """The rounded weight, through which gradients pass."""
        return self._round()[0].view(self.outputs, -1)

    @torch.no_grad()
    def result(self) -> QuantizedWeight:
        values, scales, zeros = self._round()
        # A scale that its type rounded down can put the zero point one past the last code.
        zeros = torch.as_tensor(zeros, device=scales.device).clamp(max=self.scheme.max_code).expand_as(scales)
        # The values are whole multiples of the scales, so this only reads the codes back.
        codes = (values / scales).round_().add_(zeros).clamp_(0, self.scheme.max_code)
        codes, scales, zeros = (tensor.reshape(self.outputs, -1) for tensor in (codes, scales, zeros))
        return QuantizedWeight.from_codes(self.scheme, codes, scales, zeros)

    def _round(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | int]:
        return self.quantizer(
            self.groups,
            bits=self.scheme.bits,
            group_size=self.groups.shape[1],
            v=self.nudges,
            min_scale=self.range_shares[0],
            max_scale=self.range_shares[1],
            scale_dtype=self.scale_dtype,
            tensor_min=self.low,
            tensor_max=self.high,
        )


class Descent:
    """Steps that shrink linearly to nothing."""

    def __init__(self, roundings: Sequence[TunableRounding], options: AutoRoundOptions) -> None:
        nudges = [rounding.nudges for rounding in roundings]
        self.range_shares = [rounding.range_shares for rounding in roundings]
        self.parameters = nudges + self.range_shares
        rate = options.learning_rate or 1 / options.steps
        groups = [{"params": nudges}, {"params": self.range_shares, "lr": options.range_learning_rate or rate}]
        self.optimizer = import_auto_round().optimizer(groups, lr=rate)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.0, options.steps)

    @torch.no_grad()
    def step(self) -> None:
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        for shares in self.range_shares:
            shares.clamp_(0, 1)
