"""The native path's key-value cache: layers of an ordinary `DynamicCache`, in float16, with room to grow."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .structs import PAGE

LARGEST = torch.finfo(torch.float16).max
LEAST_ROOM = 128  # tokens

Form = tuple[int, int, int]  # batch, heads, head size


class NativeLayer(DynamicLayer):
    """The layout is that of csrc/runtime/decoder_kernels.h. `keys` and `values` give copies in the usual one.

    Code that assigns to them, as the general path does, turns this into a plain `DynamicLayer` with the same contents.
    A sliding layer keeps all of its tokens too, so any number of them can be taken back.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.device, self.is_initialized = dtype, torch.device("cpu"), True
        self.length = self.capacity = 0
        self.form: Form | None = None

    def reserve(self, form: Form, tokens: int) -> None:
        """Makes room for `tokens` in all."""
        if form == self.form and tokens <= self.capacity:
            return
        if self.length and form != self.form:
            raise ValueError(
                f"The cache is of another model or batch: its batch, heads and head size are {self.form}, not {form}."
            )
        batch, heads, size = form
        capacity = _whole_pages(tokens + max(LEAST_ROOM, tokens // 2))
        store = torch.empty(2, batch, heads, capacity, size, dtype=torch.float16, device="cpu")
        if used := _whole_pages(self.length):
            store[..., :used, :] = self.store[..., :used, :]
        self._hold(store)

    def fill(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        """From a stock layer. A sliding one holds only the last of its `length` tokens; nothing reads the others."""
        batch, heads, held, size = keys.shape
        self.reserve((batch, heads, size), length)
        padding = (0, 0, length - held, -length % PAGE)
        keys, values = (F.pad(states.detach().float().clamp(-LARGEST, LARGEST), padding) for states in (keys, values))
        self.length = length
        self._pages().copy_(keys.unflatten(2, (-1, PAGE)))
        self.store[1, :, :, : values.shape[2]] = values

    def _hold(self, store: torch.Tensor) -> None:
        self.store = store  # [keys and values, batch, heads, capacity, head size]
        _, batch, heads, self.capacity, size = store.shape
        self.form = (batch, heads, size)
        self.fields = (store.data_ptr(), store.data_ptr() + store.nbytes // 2, self.capacity)  # `LayerCache`

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.form:
            self._hold(self.store)  # A copy has other addresses.

    def _pages(self) -> torch.Tensor:
        """The keys as [batch, heads, pages, tokens of a page, head size]."""
        pages = self.store[0, :, :, : _whole_pages(self.length)]
        return pages.view(*pages.shape[:2], -1, pages.shape[3], PAGE).mT

    @property
    def keys(self) -> torch.Tensor:
        if not self.length:
            return torch.empty(0, dtype=self.dtype)
        return self._pages().flatten(2, 3)[:, :, : self.length].to(self.dtype)

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._turn_plain(keys, self.values)

    @property
    def values(self) -> torch.Tensor:
        return self.store[1, :, :, : self.length].to(self.dtype) if self.length else torch.empty(0, dtype=self.dtype)

    @values.setter
    def values(self, values: Any) -> None:
        self._turn_plain(self.keys, values)

    def _turn_plain(self, keys: Any, values: Any) -> None:
        plain = DynamicLayer()
        vars(plain).update(keys=keys, values=values, dtype=self.dtype, device=self.device, is_initialized=True)
        self.__class__, self.__dict__ = DynamicLayer, vars(plain)

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.length = 0

    def crop(self, count: int) -> None:
        # What a count means changed between versions of Transformers, so a stock layer of no width is asked.
        ruler = DynamicLayer()
        ruler.keys = ruler.values = torch.empty(()).expand(1, 1, self.length, 1)
        ruler.is_initialized = True
        ruler.crop(count)
        self.length = ruler.get_seq_length()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.length:
            used = self.store[..., : _whole_pages(self.length + 1), :]  # With room for the token that comes next.
            self._hold(used[:, indices].contiguous())

    reorder_cache = batch_select_indices


def _whole_pages(tokens: int) -> int:
    return tokens + -tokens % PAGE


def is_adoptable(cache: Any) -> bool:
    kinds = (NativeLayer, DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and not cache.offloading and all(type(layer) in kinds for layer in cache.layers)


def adopt(cache: Any, count: int, dtype: torch.dtype) -> list[NativeLayer]:
    """Turns the layers of `cache` into `count` native ones, with the same contents."""
    layers = cache.layers
    if len(layers) == count and all(type(layer) is NativeLayer for layer in layers):
        return layers
    if len(layers) != count and any(layer.get_seq_length() for layer in layers):
        raise ValueError(f"The cache is of another model: it has {len(layers)} layers, and this model has {count}.")
    adopted = [NativeLayer(dtype) for _ in range(count)]
    for new, old in zip(adopted, layers, strict=False):
        if length := old.get_seq_length():
            new.fill(old.keys, old.values, length)
    layers[:] = adopted
    return layers
