"""A list of blocks that, while its owner runs natively, hands the owner's loop stand-ins for them.

All but the last stand-in of a run of blocks return a token with which nothing can be computed, and the last one runs
them all. A loop that wants anything of the states between the blocks therefore fails, and never gets wrong values.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import groupby
from typing import Any

import torch
from torch import nn

from ...kernels import library
from ...kernels.native import address
from ..parts import Parts, require
from ..structs import EncoderLayer, Encoding
from ..trace import Unsupported
from .block import describe_block

# Blocks are handed these, and their kind of attention does not read them.
IGNORED = {"position_ids", "token_type_ids", "use_cache", "return_dict", "num_items_in_batch"}

_stand_ins: ContextVar[tuple[nn.Module, list[Any]] | None] = ContextVar("stand_ins", default=None)


class NativeStack(nn.ModuleList):
    def __iter__(self) -> Iterator[Any]:
        if not torch.compiler.is_compiling() and (current := _stand_ins.get()) and current[0] is self:
            return iter(current[1])
        return super().__iter__()


class Pending:
    """The states between two native blocks, which never exist."""

    def __init__(self, hidden: torch.Tensor, mask: Any) -> None:
        self.start, self.given_mask = hidden, mask


class Run:
    """Consecutive blocks that one native call runs."""

    def __init__(self, block: nn.Module, layers: list[EncoderLayer], returns_tuple: bool) -> None:
        self.layers, self.returns_tuple = (EncoderLayer * len(layers))(*layers), returns_tuple
        self.names = list(inspect.signature(block.forward).parameters)
        self.ignored = IGNORED - set(self.names)
        self.width = layers[0].down.linear.weight.outputs

    def stand_ins(self, first_only: bool) -> list[Callable[..., Any]]:
        pending: list[Pending] = []

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(self.names, args, strict=False), **kwargs)
            hidden, mask = given.pop(self.names[0]), given.pop("attention_mask", None)
            others = [
                name
                for name, value in given.items()
                if not (value is None or value is False or isinstance(value, str) or name in self.ignored)
            ]
            require(not others, f"its blocks are given {', '.join(others)}")
            if pending:
                require(hidden is pending[-1] and mask is hidden.given_mask, "it changes the states between its blocks")
            pending.append(hidden if pending else Pending(hidden, mask))
            result = pending[0] if len(pending) < len(self.layers) else self.encode(pending[0].start, mask, first_only)
            return (result,) if self.returns_tuple else result

        return [stand_in] * len(self.layers)

    def encode(self, hidden: torch.Tensor, mask: Any, first_only: bool) -> torch.Tensor:
        usable = type(hidden) is torch.Tensor and hidden.is_cpu and hidden.is_floating_point() and hidden.numel()
        require(usable and hidden.shape[2:] == (self.width,), "its states are not [batch, tokens, width]")
        require(not (hidden.requires_grad and torch.is_grad_enabled()), "gradients are on")
        batch, tokens, width = hidden.shape
        floats, real = hidden.float().contiguous(), _real_tokens(mask, batch, tokens)
        output = floats.new_empty(batch, 1 if first_only else tokens, width)
        pointers = map(address, (floats, real, output))
        call = Encoding(self.layers, len(self.layers), batch, tokens, width, first_only, *pointers)
        library.check(library.load().c.inc_encode(ctypes.byref(call), torch.get_num_threads()))
        return output.to(hidden.dtype)


def _real_tokens(mask: Any, batch: int, tokens: int) -> torch.Tensor | None:
    """bool [batch, tokens], from the mask that a block is given."""
    if mask is None:
        return None
    reason = "its attention mask hides more than padding"
    shapes = [(rows, 1, queries, tokens) for rows in (1, batch) for queries in (1, tokens)]
    require(type(mask) is torch.Tensor and mask.is_cpu and mask.shape in shapes, reason)
    row = mask[:, :, :1]
    require(mask.stride(2) == 0 or torch.equal(mask, row.expand_as(mask)), reason)
    if mask.dtype != torch.bool:
        require(mask.is_floating_point() and ((row == 0) | (row <= -1e4)).all(), reason)
        row = row == 0
    return row[:, 0, 0].expand(batch, tokens).contiguous()


class StackPlan:
    """Raises `Unsupported` if no block can be native. `obstacle` says why some other block is not."""

    def __init__(self, stack: nn.Module) -> None:
        self.stack, self.parts = stack, Parts()
        self.obstacle: str | None = None
        self.items: list[Any] = []  # Runs, and the other blocks.
        described = [(block, self._describe(block)) for block in stack._modules.values()]
        for kind, group in groupby(
            described, lambda item: item[1] and (type(item[0]), item[1][0].down.linear.weight.outputs)
        ):
            blocks, layers = zip(*group, strict=True)
            self.items += [Run(blocks[0], [layer for layer, _ in layers], layers[0][1])] if kind else blocks
        require(any(isinstance(item, Run) for item in self.items), self.obstacle or "it has no blocks")

    def _describe(self, block: Any) -> tuple[EncoderLayer, bool] | None:
        try:
            require(not any("forward" in vars(module) for module in block.modules()), "its blocks have been patched")
            return describe_block(block, self.parts)
        except Unsupported as reason:
            self.obstacle = str(reason)
            return None

    def call(self, forward: Callable[[], Any], first_only: bool) -> Any:
        stand_ins: list[Any] = []
        for item in self.items:
            stand_ins += item.stand_ins(first_only and item is self.items[-1]) if isinstance(item, Run) else [item]
        token = _stand_ins.set((self.stack, stand_ins))
        try:
            return forward()
        finally:
            _stand_ins.reset(token)
