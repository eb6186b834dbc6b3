"""Views of a packed weight, such as `weight[3]`. They hold a float copy, so a write to one would be lost."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Tensor = torch.Tensor


class ReadOnlyTensor(Tensor):
    """Its own views are read-only too. Whatever is computed from it, or cloned, is an ordinary tensor."""

    plain: Tensor  # Over the same memory.

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> "ReadOnlyTensor":
        tensor = Tensor._make_subclass(cls, plain)
        tensor.plain = plain
        return tensor

    def __init__(self, plain: Tensor) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run_on_floats(func, args, kwargs or {}, cls, lambda tensor: tensor.plain)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain.clone()

    def tolist(self) -> Any:
        return self.plain.tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.plain.numpy(force=force)
        array.flags.writeable = False
        return array

    def apply_(self, function: Any) -> NoReturn:
        refuse_change("apply_")


def run_on_floats(op: Any, args: Any, kwargs: dict[str, Any], kind: type, floats_of: Callable[[Any], Tensor]) -> Any:
    """Runs `op` on the float values of each tensor of that `kind`. What it gives as a view of them is read-only."""
    if any(isinstance(target, kind) for target in _written_by(op, args, kwargs)):
        refuse_change(str(op))
    copies = []

    def unwrap(tensor: Tensor) -> Tensor:
        copies.append(floats_of(tensor))
        return copies[-1]

    def wrap(result: Tensor) -> Tensor:
        is_view = any(torch._C._is_alias_of(result, copy) for copy in copies)  # type: ignore[attr-defined]
        return ReadOnlyTensor(result) if is_view else result

    # A view must be of the same kind as its base.
    with torch.inference_mode(args[0].is_inference()) if op.is_view else nullcontext():
        args, kwargs = tree_map_only(kind, unwrap, (args, kwargs))
        return tree_map_only(Tensor, wrap, op(*args, **kwargs))


def _written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """The tensors that an op changes: also those in `out`, or in a list."""
    for place, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield from tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name))


def refuse_change(operation: str) -> NoReturn:
    raise RuntimeError(
        f"A quantized weight, or a view of one, can't be changed in place ({operation}): "
        "change the float model instead, or the copy that weight.dequantize() gives."
    )
