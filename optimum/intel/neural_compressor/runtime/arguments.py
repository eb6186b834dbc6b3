"""The arguments of a block after its states: what each one is, and small stand-ins to try the block with."""

from collections import UserDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from transformers.cache_utils import Cache

from .cache import Shared, blank_like
from .graph import Source, Unsupported, require
from .tracing.leaves import SharedStates

PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device}
BATCH = 2
OF_MEMORY = ("encoder", "cross", "key_value_states")


def _holds_arguments(value: Any) -> bool:
    """A dictionary that is empty, or has shared keys, is one that blocks write to."""
    return type(value) is dict and bool(value) and not isinstance(next(iter(value.values())), Shared)


def flatten(values: Any, leaves: list[Any]) -> tuple[Hashable, ...]:
    """Adds all that is not plain to `leaves`. Calls with an equal result can share a plan."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            key.append(value)
        elif kind is tuple or kind is list:
            key.append(flatten(value, leaves))
        elif _holds_arguments(value):
            key.append((*value, flatten(value.values(), leaves)))
        else:
            leaves.append(value)
            key.append((kind, value.dtype, value.ndim) if isinstance(value, torch.Tensor) else kind)
    return tuple(key)


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """With `replace` applied to each leaf, in the order of `flatten`."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is tuple or kind is list:
        return kind(replaced(each, replace) for each in value)
    if _holds_arguments(value):
        return {name: replaced(each, replace) for name, each in value.items()}
    return replace(value)


def is_shared(leaf: Any) -> bool:
    return isinstance(leaf, (dict, UserDict))


class Untouchable:
    """Stands for an object of an unknown kind, which a block may only hand on: no guard would see it change."""

    def __getattribute__(self, name: str) -> Any:
        raise Unsupported("its blocks read an argument that is neither a tensor nor a plain value")


class Examples:
    """Made-up calls of a block, like one real call but with few tokens."""

    def __init__(self, states: torch.Tensor, named: list[tuple[str, Any]], positional: int) -> None:
        """`named` are the other arguments, of which the first ones are `positional`."""
        self.named, self.positional = named, positional
        (self.batch, self.tokens, self.width), self.dtype = states.shape, states.dtype
        self.names: list[str] = []
        self.real: list[Any] = []
        for name, value in named:
            flatten([value], self.real)
            self.names += [name] * (len(self.real) - len(self.names))
        self.sources = [self._source(index) for index in range(len(self.real))]
        self.cache = next((index for index, leaf in enumerate(self.real) if isinstance(leaf, Cache)), None)
        self.shared = next((index for index, leaf in enumerate(self.real) if is_shared(leaf)), None)
        self.random = torch.Generator().manual_seed(0)

    def _source(self, index: int) -> Source:
        name, leaf = self.names[index], self.real[index]
        if not isinstance(leaf, torch.Tensor):
            return Source("object", index)
        if (
            leaf.dim() == 4
            and ("mask" in name or "bias" in name)
            and (leaf.is_floating_point() or leaf.dtype == torch.bool)
        ):
            return Source("pair", index, (leaf.shape[1],))
        if leaf.dim() == 3 and any(word in name for word in OF_MEMORY) and "states" in name:
            return Source("memory", index, leaf.shape[2:])
        if (
            leaf.dim() > 1
            and leaf.shape[0] in (1, self.batch)
            and leaf.shape[1] == self.tokens
            and not leaf.is_complex()
        ):
            return Source("rows", index, leaf.shape[2:])
        return Source("other", index)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, generator=self.random, dtype=torch.float32).to(dtype or self.dtype)

    def states(self, tokens: int) -> torch.Tensor:
        return self.normal(BATCH, tokens, self.width)

    def leaves(self, tokens: int, memory: int, past: int = 0) -> list[Any]:
        """`past` tokens lie before these, and are seen by them."""
        return [self._leaf(source, tokens, memory, past) for source in self.sources]

    def _leaf(self, source: Source, tokens: int, memory: int, past: int) -> Any:
        name, real = self.names[source.key], self.real[source.key]
        if source.kind == "pair":
            return self._pair(name, real, tokens, memory, past)
        if source.kind == "memory":
            return self.normal(BATCH, memory, *source.shape, dtype=real.dtype)
        if source.kind == "rows" and real.is_floating_point() and "mask" not in name:
            return self.normal(BATCH, tokens, *source.shape, dtype=real.dtype).tanh()
        if source.kind == "rows":  # The first sequence starts with padding.
            counts = past + torch.arange(tokens) + torch.arange(BATCH)[:, None]
            counts = counts.clamp(max=1) if "mask" in name else counts
            return counts.view(BATCH, tokens, *(1,) * len(source.shape)).repeat(1, 1, *source.shape).to(real.dtype)
        if source.key == self.cache:
            return blank_like(real)
        if source.key == self.shared:
            require(all(isinstance(each, Shared) for each in real.values()), "the keys that it shares are not native")
            shared = SharedStates()
            for key, (_, heads, *sizes) in ((key, each.pages.form) for key, each in real.items()):
                shared.data[key] = tuple(self.normal(BATCH, heads, past + tokens, size) for size in sizes)
            return shared
        return real.clone() if isinstance(real, torch.Tensor) else Untouchable()

    def _pair(self, name: str, real: torch.Tensor, tokens: int, memory: int, past: int) -> torch.Tensor:
        of_memory = any(word in name for word in OF_MEMORY)
        shape = BATCH, real.shape[1], tokens, memory if of_memory else past + tokens
        if "mask" not in name:
            return self.normal(*shape, dtype=real.dtype)
        seen = torch.ones(shape, dtype=torch.bool)
        seen[0, :, :, 1:2] = False
        seen = seen if of_memory or self.cache is None else seen.tril(past)
        seen[..., -1, -1] = True
        seen = seen[:, :, :1].clone() if real.shape[2] == 1 < self.tokens else seen
        if real.dtype == torch.bool:
            return seen
        return torch.zeros(seen.shape, dtype=real.dtype).masked_fill(~seen, torch.finfo(real.dtype).min)

    def arguments(self, leaves: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(leaves)
        values = [(name, replaced(value, lambda _: next(given))) for name, value in self.named]
        return [value for _, value in values[: self.positional]], dict(values[self.positional :])
