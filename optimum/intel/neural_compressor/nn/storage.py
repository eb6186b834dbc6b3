"""A packed weight has no float values in memory. Code that looks for them is refused, or it would read address 0."""

from typing import Any, NoReturn

import torch

_aten = torch.library.Library("aten", "IMPL")


def refuse_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "A quantized weight has no float values in memory, which safetensors, ONNX, AOTInductor and DLPack need. "
        "Save the whole model with save_pretrained, or take the float copy that weight.dequantize() gives."
    )


class NoStorage(torch.UntypedStorage):
    """On the meta device. Tracers ask a storage only for its size, and which tensors share it."""

    data_ptr = share_memory_ = copy_ = fill_ = resize_ = clone = cpu = tolist = refuse_memory
    __getitem__ = __setitem__ = __reduce__ = refuse_memory


def guard_data_assignment(packed: type) -> None:
    """`plain.data = weight` asks neither tensor's class, but only this op, before `plain` takes the null pointer."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: torch.Tensor, new: torch.Tensor) -> bool:
        if isinstance(new, packed) and not isinstance(tensor, packed):
            raise RuntimeError("A float tensor can't take a quantized weight as its data: give it weight.dequantize().")
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, tensor, new)

    # Only subclasses and modes have this key.
    _aten.impl(op, is_compatible, "PythonTLSSnapshot")
