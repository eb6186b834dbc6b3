"""One new token for each sequence, again and again, with all that can be prepared beforehand prepared.

Between two steps the weights have pushed Python out of every cache, so each call into PyTorch takes tens of
microseconds. This makes none for a plain model.
"""

import ctypes

import numpy as np
import torch

from ..kernels import library
from ..kernels.native import NativeMatrix
from ..nn.layers import QuantizedEmbedding
from .cache import NativeLayer
from .plan import Plan

# How far ahead positions are prepared.
SPAN = 64


class Stepper:
    def __init__(self, plan: Plan, caches: list[NativeLayer], positions: list[int], mask: torch.Tensor | None) -> None:
        """`positions` are those of the next tokens. `mask` is bool [batch, cached tokens]."""
        self.plan, self.caches, self.mask = plan, caches, mask
        self.positions = torch.tensor(positions)
        self.hidden = torch.empty(len(positions), 1, plan.width, dtype=torch.float32)
        matrix = plan.embedding.weight.matrices[0] if type(plan.embedding) is QuantizedEmbedding else None
        plain = plan.embedding_scale == 1 and plan.position_embedding is None and plan.dtype == torch.float32
        self.table = (
            matrix.struct if plain and isinstance(matrix, NativeMatrix) and matrix.outputs == plan.vocabulary else None
        )
        self.taken = self.span = 0

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """int64 [batch] to float32 logits [batch, vocabulary]."""
        plan = self.plan
        if self.taken == self.span:
            self._prepare()
        step = self.step.struct
        if self.table is not None and min(listed := tokens.tolist()) >= 0 and max(listed) < plan.vocabulary:
            library.check(
                library.load().c.inc_rows(ctypes.byref(self.table), tokens.tobytes(), len(listed), step.hidden, 1)
            )
        else:
            self.hidden.copy_(plan.embed(torch.from_numpy(tokens)[:, None], None, self.positions[:, None] + self.taken))
        self.step.run()
        self.taken += 1
        step.past += 1
        for index, table in enumerate(self.tables):
            self.step.rotaries[2 * index] += table.nbytes // self.span
        for cache in self.caches:
            cache.length += 1
        if self.logits is not None:
            return self.logits.copy()
        return plan.logits(self.step)[:, 0].to(torch.float32, copy=True).numpy()

    def _prepare(self) -> None:
        plan = self.plan
        self.positions += self.taken
        lowest, highest = map(int, self.positions.aminmax())
        plan.check_context(highest)
        span = 1 if any(rotary.depends_on_length for rotary in plan.rotaries) else SPAN
        self.taken, self.span = 0, min(span, plan.longest - highest) if plan.longest else span
        ahead = torch.arange(self.span)[:, None] + self.positions  # [span, batch]
        self.tables = [rotary.at(ahead, lowest, highest + self.span - 1).contiguous() for rotary in plan.rotaries]
        if self.mask is not None:
            self.mask = torch.cat([self.mask, self.mask.new_ones(len(self.mask), self.span)], dim=1)
        self.step = plan.prepare(self.hidden, self.tables, self.mask, self.caches, 1, room=self.span)
        self.logits = self.step.logits.numpy()[:, 0] if plan.head_is_final and self.step.logits is not None else None
