"""Keys and values in float16, with room to grow. The layout is that of csrc/runtime/op_kernels.h."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from . import structs
from .structs import LANES, PAGE

LARGEST = torch.finfo(torch.float16).max
LEAST_ROOM = 128  # tokens


class Form(NamedTuple):
    batch: int
    heads: int
    key_size: int
    value_size: int


def _whole(count: int, unit: int = PAGE) -> int:
    return count + -count % unit


class Pages:
    def __init__(self, form: Form, first: int, end: int) -> None:
        """For the tokens from `first` to `end`."""
        self.form, self.start = form, first - first % PAGE
        self.capacity = _whole(end - self.start)
        self.keys, self.values = (
            torch.empty(*form[:2], self.capacity, _whole(size, LANES), dtype=torch.float16, device="cpu")
            for size in form[2:]
        )

    @classmethod
    def holding(cls, keys: torch.Tensor, values: torch.Tensor, first: int) -> "Pages":
        """From [batch, heads, tokens, size] of each."""
        batch, heads, tokens, size = keys.shape
        pages = cls(Form(batch, heads, size, values.shape[-1]), first, first + tokens)
        lead = first - pages.start
        keys, values = (
            F.pad(states.detach().float(), (0, -states.shape[-1] % LANES, lead, -(lead + tokens) % PAGE))
            for states in (keys, values)
        )
        pages._turned_keys().copy_(keys.clamp_(-LARGEST, LARGEST).unflatten(2, (-1, PAGE)))
        pages.values.copy_(values.clamp_(-LARGEST, LARGEST))
        return pages

    def _turned_keys(self) -> torch.Tensor:
        """[batch, heads, pages, tokens of a page, size]"""
        return self.keys.view(*self.form[:2], -1, self.keys.shape[-1], PAGE).mT

    def read(self, first: int, end: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = slice(first - self.start, end - self.start)
        keys = self._turned_keys()[:, :, : _whole(tokens.stop) // PAGE].flatten(2, 3)
        return (
            keys[:, :, tokens, : self.form.key_size].to(dtype, copy=True).contiguous(),
            self.values[:, :, tokens, : self.form.value_size].to(dtype, copy=True).contiguous(),
        )

    def with_room(self, first: int, end: int, tokens: int) -> "Pages":
        """Keeps the tokens from `first` to `end`, and takes that many more. Earlier ones may be dropped."""
        room = max(LEAST_ROOM, (end + tokens - first) // 2)
        if end + tokens <= self.start + self.capacity and first - self.start <= 2 * room:
            return self
        return self._moved(Pages(self.form, first, end + tokens + room), end, slice(None))

    def selected(self, indices: torch.Tensor, first: int, end: int) -> "Pages":
        batch = len(torch.arange(self.form.batch, device="cpu")[indices])
        return self._moved(Pages(self.form._replace(batch=batch), first, end + 1), end, indices)

    def _moved(self, pages: "Pages", end: int, indices: torch.Tensor | slice) -> "Pages":
        skipped, used = pages.start - self.start, _whole(end - pages.start)
        pages.keys[:, :, :used] = self.keys[indices, :, skipped : skipped + used]
        pages.values[:, :, :used] = self.values[indices, :, skipped : skipped + used]
        return pages

    def struct(self, window: int = 0, length: int = 0) -> structs.Store:
        keys, values = self.keys, self.values
        return structs.Store(
            keys.data_ptr(), values.data_ptr(), *keys.shape, values.shape[3], self.start, window, length
        )
