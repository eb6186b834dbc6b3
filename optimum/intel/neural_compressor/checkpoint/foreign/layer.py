"""What the readers of all formats are given, and what they give."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...weight import WHOLE_ROW, QuantizedWeight, check_tensor
from ..pickles import UnsupportedFile


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors by their last names, and what the model of config.json says of it."""

    name: str
    tensors: Mapping[str, torch.Tensor]
    outputs: int
    inputs: int
    class_name: str = "Linear"

    def take(self, suffix: str, shape: tuple[int, ...] | None = None, *dtypes: torch.dtype) -> torch.Tensor:
        if suffix not in self.tensors:
            raise ValueError(f"its {suffix} is missing")
        if shape is not None:
            check_tensor(f"the values of {suffix}", self.tensors[suffix], shape, *dtypes)
        return self.tensors[suffix]


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[StoredLayer], QuantizedWeight]
    marker: str  # A module that has a tensor of this name is packed.
    parts: tuple[str, ...]  # The other tensors that it may have, but for a bias.
    strays: Mapping[str, str] = field(default_factory=dict)  # Why a tensor of this name is refused in other modules.
    note: str | None = None
    # Given all names of tensors, others for those that the tool has moved.
    renames: Callable[[Collection[str]], Mapping[str, str]] = lambda keys: {}


class Layout(NamedTuple):
    bits: int
    group_size: int

    @classmethod
    def read(cls, bits: Any, group_size: Any, widths: tuple[int, ...]) -> "Layout":
        if type(bits) is not int or bits not in widths:
            raise UnsupportedFile(f"it has bits={bits!r}, and this format is read at {', '.join(map(str, widths))}")
        if type(group_size) is not int or (group_size < 1 and group_size != WHOLE_ROW):
            raise ValueError(f"its config has group_size={group_size!r}")
        return cls(bits, group_size)

    def size(self, inputs: int) -> int:
        return inputs if self.group_size == WHOLE_ROW else min(self.group_size, inputs)

    def groups(self, inputs: int) -> int:
        """The last may be short."""
        return -(-inputs // self.size(inputs))


def choose_layout(layouts: Iterable[Layout], layer: StoredLayer, fits: Callable[[Layout], bool]) -> Layout:
    """Each tool has its own rules for the names in its overrides. The shapes tell which one a layer got."""
    named = sorted({Layout(layout.bits, layout.size(layer.inputs)) for layout in layouts})
    if len(fitting := list(filter(fits, named))) == 1:
        return fitting[0]
    shapes = ", ".join(f"{suffix} {list(tensor.shape)}" for suffix, tensor in sorted(layer.tensors.items()))
    wanted = " or ".join(f"{bits} bits in groups of {size}" for bits, size in fitting or named)
    size = f"{layer.outputs} outputs by {layer.inputs} inputs"
    raise ValueError(f"it has {shapes}, but its config makes it {size}, at {wanted}")


def section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Empty if it is absent or null."""
    if not isinstance(value := settings.get(key) or {}, dict):
        raise ValueError(f"the {key} of its config is not an object")
    return value


def sections(settings: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    outer = section(settings, key)
    return [section(outer, name) for name in outer]


def read_version(given: Any) -> tuple[int, ...]:
    """The numbers that it starts with: (6, 1, 0) for "6.1.0-dev", and () if there are none."""
    found = re.match(r"\d{1,9}(\.\d{1,9})*", str(given))
    return tuple(map(int, found[0].split("."))) if found else ()


def require(settings: Mapping[str, Any], key: str, *supported: Any) -> Any:
    """Its value, in lower case. `supported` has None if the key may be absent."""
    value = given.lower() if isinstance(given := settings.get(key), str) else given
    if value not in supported:
        usable = " or ".join(repr(each) for each in supported if each)
        raise UnsupportedFile(f"it has {key}={given!r}" + (f", and only {usable} is read" if usable else ""))
    return value
