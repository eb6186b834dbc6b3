"""Shadows: int64 tensors that stand for a block's tensors. Each element names a column of the graph, and a token.

Any op that only moves elements is resolved by running it on shadows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..graph import Columns, require

ROWS = 32
FIRST_MEMORY_ROW = 16  # Tokens of the sequence that cross-attention looks at.
ROWLESS = ROWS - 1  # The same for all tokens.
MIXES = "it mixes tokens in a way that has no native op"


@dataclass
class Opaque:
    """A value that has no place in a graph. That only matters if a result depends on it."""

    reason: str
    counts: bool = False  # It only counts up, or compares such counts.


def of_rows(columns: Columns, shape: Sequence[int], first_row: int = 0) -> torch.Tensor:
    """For a tensor of [batch, tokens, ...]."""
    rows = first_row + np.arange(shape[0] * shape[1])
    return torch.from_numpy(columns * ROWS + rows[:, None]).view(*shape)


def of_constant(columns: Columns, shape: Sequence[int]) -> torch.Tensor:
    shadow = torch.from_numpy(columns * ROWS + ROWLESS)
    return shadow.view(tuple(shape)) if len(columns) == math.prod(shape) else shadow.expand(*shape).clone()


def is_rowless(shadow: torch.Tensor) -> bool:
    return bool((shadow.numpy() & ROWLESS == ROWLESS).all())


def constant_columns(shadow: torch.Tensor) -> Columns:
    require(is_rowless(shadow), MIXES)
    return shadow.numpy() // ROWS


class Aligned:
    """Shadows of [..., size] whose vectors go together. Each token must have the same columns in its vectors."""

    def __init__(self, shadows: Sequence[torch.Tensor], batch: int) -> None:
        self.shape = np.broadcast_shapes(*(shadow.shape[:-1] for shadow in shadows))
        require(all(shadow.numel() for shadow in shadows), "it computes with an empty tensor")
        arrays = [np.broadcast_to(each.numpy(), (*self.shape, each.shape[-1])) for each in shadows]
        arrays = [array.reshape(-1, array.shape[-1]) for array in arrays]
        tokens = [(array & ROWLESS).astype(np.int8) for array in arrays]
        self.rows = np.min([each.min(1) for each in tokens], axis=0)
        require(all(((each == self.rows[:, None]) | (each == ROWLESS)).all() for each in tokens), MIXES)
        counts = np.bincount(self.rows)[self.rows.min() :]
        require((counts == counts[0]).all() and (self.rows[0] == ROWLESS or len(counts) > batch), MIXES)
        self.order = np.argsort(self.rows, kind="stable").reshape(len(counts), -1)
        self.columns: list[Columns] = []  # [groups, size] of each
        for array in arrays:
            columns = array[self.order] // ROWS
            require((columns == columns[0]).all(), "it treats tokens by their place")
            self.columns.append(columns[0])

    def shadow(self, columns: Columns) -> torch.Tensor:
        """For a result with a vector in place of each that was given."""
        groups = columns.reshape(self.order.shape[1], -1)
        result = np.empty((self.order.size, groups.shape[1]), np.int64)
        result[self.order] = groups * ROWS
        result += self.rows[:, None]
        return torch.from_numpy(result).view(*self.shape, -1)


def by_heads(shadow: torch.Tensor, batch: int) -> tuple[Columns, int]:
    """The [heads, size] columns of a [batch and heads..., tokens, size] shadow, and its first row."""
    tokens, size = shadow.shape[-2:]
    require(shadow.numel() % (batch * tokens * size) == 0, MIXES)
    array = shadow.numpy().reshape(batch, -1, tokens, size)
    columns, first_row = array[0, :, 0] // ROWS, int((array[0, :, 0] & ROWLESS).min())
    require(first_row in (0, FIRST_MEMORY_ROW), MIXES)
    for row, place in enumerate(np.ndindex(batch, tokens), first_row):  # One at a time, since logits are wide.
        rows = array[place[0], :, place[1]] - columns * ROWS
        require(((rows == row) | (rows == ROWLESS)).all(), MIXES)
    return columns, first_row


def of_heads(columns: Columns, batch: int, tokens: int) -> torch.Tensor:
    """[batch, heads, tokens, size] from [heads, size]."""
    return of_rows(columns.ravel(), (batch, tokens, *columns.shape)).transpose(1, 2)
