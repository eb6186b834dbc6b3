"""Rotary tables, taken from the model's own module so that every kind of scaling works."""

import threading

import torch

from .trace import Call

LEAST_POSITIONS = 1024

# With these kinds, the module changes its frequencies as it runs.
_changing = threading.Lock()


class RotaryTable:
    def __init__(self, call: Call) -> None:
        self.module, self.size = call.module, call.output[0].shape[-1]
        self.args = call.args[2:]
        self.kwargs = {name: value for name, value in call.kwargs.items() if name != "position_ids"}
        kinds = str(getattr(self.module, "rope_type", "dynamic"))
        self.depends_on_length = "dynamic" in kinds or "longrope" in kinds
        self.table = torch.empty(0)

    def at(self, positions: torch.Tensor, lowest: int, highest: int) -> torch.Tensor:
        """float32 [batch, tokens, cosines and sines, size], for `positions` [batch, tokens] within those bounds."""
        if self.depends_on_length or lowest < 0:
            with _changing:
                return self.compute(positions)
        table = self.table
        if highest >= len(table):
            table = self.table = self.compute(torch.arange(max(LEAST_POSITIONS, 2 * highest))[None])[0]
        return table[positions]

    def compute(self, positions: torch.Tensor) -> torch.Tensor:
        cosines, sines = self.module.forward(torch.empty(0, dtype=torch.float32), positions, *self.args, **self.kwargs)
        return torch.stack((cosines, sines), dim=2).float()
