"""A layer's inputs in training: rounded as the kernels round them, and observed if their grid is static."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...algorithms.activations import rounded, static_grid
from ...conversion.int8.padding import Padding
from ...conversion.ranks import current_ranks
from ...weight import InputScales, Rounding

# How far a range moves towards the extremes of each update.
MOMENTUM = 0.05


class Observation:
    """Tells when inputs count: in a forward pass of training, but not when gradient checkpointing repeats a part."""

    def __init__(self) -> None:
        self.is_on, self.padding = False, Padding()

    def follow(self, model: nn.Module) -> ExitStack:
        """Padding is known for as long as the result is kept."""
        model.register_forward_pre_hook(self._start)
        model.register_forward_hook(self._stop, always_call=True)
        hooks = ExitStack()
        hooks.enter_context(self.padding.following(model))
        return hooks

    def _start(self, model: nn.Module, args: Any) -> None:
        self.is_on = model.training

    def _stop(self, *call: Any) -> None:
        self.is_on = False


class InputRounder:
    """A range changes only between updates, so it is the same however an update's samples are split up."""

    def __init__(self, rounding: Rounding, start: InputScales, symmetric: bool, observation: Observation) -> None:
        self.rounding, self.multipliers, self.symmetric = rounding, start.multipliers, symmetric
        self.observation = observation
        scale, zero = start.scale or 0.0, start.zero_point
        self.low, self.high = (-127 if symmetric else -128 - zero) * scale, (127 - zero) * scale
        self.seen: torch.Tensor | None = None  # The negated lowest and the highest value since the last update.

    def scales(self, kept: torch.Tensor | None = None) -> InputScales:
        """For the inputs that pruning has `kept`."""
        multipliers = None if self.multipliers is None else self.multipliers.cpu()
        multipliers = multipliers if multipliers is None or kept is None else multipliers[kept]
        return InputScales(multipliers, *self._grid())

    def multipliers_on(self, device: torch.device) -> torch.Tensor | None:
        if self.multipliers is not None:
            self.multipliers = self.multipliers.to(device)
        return self.multipliers

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        multipliers, scales = self.multipliers_on(x.device), InputScales(None, *self._grid())
        values = x.float() if multipliers is None else x * multipliers
        if scales.scale is not None:
            if self.observation.is_on:
                self._observe(x, multipliers)
            # What is clipped gets no gradient.
            values = values.clamp(*((code - scales.zero_point) * scales.scale for code in (-128, 127)))
        exact = values.detach()
        values = values + (rounded(exact.reshape(-1, x.shape[-1]), self.rounding, scales).view_as(exact) - exact)
        return (values if multipliers is None else values / multipliers).to(x.dtype)

    def state_dict(self) -> dict[str, torch.Tensor]:
        state = {"rounding": torch.tensor(int(self.rounding))}
        state["range"] = torch.tensor([self.low, self.high], dtype=torch.float64)
        return state if self.multipliers is None else state | {"multipliers": self.multipliers.to("cpu", copy=True)}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.rounding, self.multipliers = Rounding(int(state["rounding"])), state.get("multipliers")
        (self.low, self.high), self.seen = state["range"].tolist(), None

    def _grid(self) -> tuple[float | None, int]:
        return static_grid(self.low, self.high, self.symmetric) if self.rounding == Rounding.STATIC else (None, 0)

    def _observe(self, x: torch.Tensor, multipliers: torch.Tensor | None) -> None:
        rows = self.observation.padding.real_rows(x).float()
        if rows.numel():
            low, high = (rows if multipliers is None else rows * multipliers).aminmax()
            extremes = torch.stack([-low, high])
            self.seen = extremes if self.seen is None else self.seen.maximum(extremes)


def update_ranges(rounders: list[InputRounder]) -> None:
    """By what all ranks have seen. Every rank must call it."""
    if not (rounders := [rounder for rounder in rounders if rounder.rounding == Rounding.STATIC]):
        return
    unseen = torch.full((2,), -math.inf)
    own = torch.stack([unseen if rounder.seen is None else rounder.seen.cpu() for rounder in rounders])
    extremes = torch.stack(current_ranks().gather(own)).amax(0).tolist()
    for rounder, (below, above) in zip(rounders, extremes, strict=True):
        rounder.seen = None
        if math.isfinite(below + above):  # Not so if the layer was not reached, or if float16 overflowed.
            rounder.low += MOMENTUM * (-below - rounder.low)
            rounder.high += MOMENTUM * (above - rounder.high)
