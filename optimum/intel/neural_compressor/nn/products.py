"""The uses of a packed weight that have a kernel. Each returns None for any other, which then runs on float values."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from ..kernels.matrix import Window
from ..weight import FLOAT_TYPES

Tensor = torch.Tensor
aten = torch.ops.aten


def _is_packed(tensor: Any) -> bool:
    return isinstance(getattr(tensor, "matrices", None), tuple)  # A proxy of torch.fx has every attribute.


def has_kernel(weight: Any) -> bool:
    """Kernels give the gradients of inputs alone, and know neither `torch.func` nor forward-mode derivatives."""
    if not _is_packed(weight) or weight.dtype not in FLOAT_TYPES or (weight.wants_gradient and torch.is_grad_enabled()):
        return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


def is_matrix(weight: Any, transposed: bool) -> bool:
    return has_kernel(weight) and weight.dim() == 2 and weight.transposed == transposed


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    return weight.matrices[0].linear(input, bias) if is_matrix(weight, transposed=False) else None


def _matmul(input: Any, other: Any, **options: Any) -> Tensor | None:
    if options or _is_packed(input) == _is_packed(other):
        return None
    if is_matrix(other, transposed=True):
        return other.matrices[0].linear(input)
    if is_matrix(input, transposed=False) and other.dim() > 1:
        return input.matrices[0].linear(other.mT).mT
    if has_kernel(other) and other.transposed and input.dim() == 3 and len(input) == len(other.matrices):
        return torch.stack([matrix.linear(rows) for matrix, rows in zip(other.matrices, input, strict=True)])
    return None


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: Any) -> Tensor | None:
    if options or input.shape != mat2.shape[1:] or not is_matrix(mat2, transposed=True):
        return None
    return mat2.matrices[0].linear(mat1, input)


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *of_training: Any, **named: Any
) -> Tensor | None:
    if max_norm is not None or not is_matrix(weight, transposed=False):
        return None
    return weight.matrices[0].rows(input).to(weight.dtype)


def _convolve(
    input: Tensor, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor | None:
    is_plain = groups == 1 and not isinstance(padding, str) and input.dim() == weight.dim()
    if not (has_kernel(weight) and weight.window and is_plain):
        return None
    axes = len(weight.window)
    parts = [(part,) if isinstance(part, int) else tuple(part) for part in (stride, padding, dilation)]
    window = Window(weight.window, *(part * axes if len(part) == 1 else part for part in parts))
    return weight.matrices[0].convolve(input, bias, window)


def _convolution(input: Tensor, weight: Any, *options: Any) -> Tensor | None:
    *of_window, transposed, _, groups = options
    return None if transposed else _convolve(input, weight, *of_window, groups=groups)  # type: ignore[misc]


# A model calls the functions, and a program of `torch.export` the ops.
PRODUCTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.linear, aten.linear.default), _linear),
    F.embedding: _embedding,
    aten.embedding.default: lambda weight, indices, *of_training, **named: _embedding(indices, weight),
    **dict.fromkeys((F.conv1d, F.conv2d, aten.conv1d.default, aten.conv2d.default), _convolve),
    aten.convolution.default: _convolution,
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm), _matmul),
    **dict.fromkeys((Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm), _matmul),
    **dict.fromkeys((aten.matmul.default, aten.mm.default, aten.bmm.default), _matmul),
    **dict.fromkeys((torch.addmm, aten.addmm.default), _addmm),
}
