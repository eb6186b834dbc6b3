"""A parameter that looks like a float weight to a model's code, and is matrices of another kind inside.

Models use their weights in many ways: `F.linear(x, w)`, `x @ w.T`, `w[expert]`, `w.dtype`. Answering those here lets
every architecture run its own code on our kernels, and keeps tied weights tied.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from ..kernels.backends import move
from ..kernels.devices import find_device
from ..kernels.matrix import Matrix, Window, as_filters

Tensor = torch.Tensor


class MatrixTensor(Tensor):
    """[outputs, inputs], or [inputs, outputs] if `transposed`; with an axis of experts in front if `stacked`.

    With a `window`, it is the filters of a convolution: [outputs, channels, *window].
    """

    matrices: tuple[Matrix, ...]
    transposed: bool
    stacked: bool
    window: tuple[int, ...]
    # Plain attributes hide torch's own, which torch.compile can't read from a tensor of this kind.
    dtype: Any = None
    device: Any = None
    shape: Any = None

    @staticmethod
    def __new__(
        cls: Any,
        matrices: Sequence[Matrix],
        dtype: torch.dtype,
        transposed: bool = False,
        stacked: bool = False,
        window: Sequence[int] = (),
    ) -> "MatrixTensor":
        outputs, inputs = matrices[0].outputs, matrices[0].inputs
        shape = (len(matrices),) * stacked + ((inputs, outputs) if transposed else (outputs, inputs))
        if window:
            shape = (outputs, inputs // math.prod(window), *window)
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=matrices[0].device)
        tensor.matrices, tensor.transposed, tensor.stacked = tuple(matrices), transposed, stacked
        tensor.window, tensor.dtype, tensor.device = tuple(window), dtype, matrices[0].device
        tensor.shape = torch.Size(shape)
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MatrixTensor(shape={list(self.shape)}, {getattr(self.matrices[0], 'scheme', 'float')})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        flags = {"_is_param": True} if isinstance(self, torch.nn.Parameter) else None
        return MatrixTensor, (self.matrices, self.dtype, self.transposed, self.stacked, self.window), flags

    def __setstate__(self, flags: dict[str, Any]) -> None:
        self.__dict__.update(flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MatrixTensor":
        copy = self._like()
        copy.__dict__.update(self.__dict__)
        return copy

    def dim(self) -> int:
        return len(self.shape)

    def dequantize(self, operation: str | None = None) -> Tensor:
        """An ordinary tensor. Name the `operation` if this is a slow path that the user should hear of."""
        values = [matrix.dequantize_for(operation) if operation else matrix.dequantize() for matrix in self.matrices]
        tensor = (torch.stack(values) if self.stacked else values[0]).to(self.dtype)
        if self.window:
            return as_filters(tensor, self.window).contiguous()
        return tensor.mT.contiguous() if self.transposed else tensor

    def _like(self, dtype: torch.dtype | None = None, flip: bool = False) -> "MatrixTensor":
        return MatrixTensor(self.matrices, dtype or self.dtype, self.transposed != flip, self.stacked, self.window)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _HANDLERS and (result := _HANDLERS[func](*args, **kwargs)) is not None:
                return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            with torch.inference_mode(args[0].is_inference()):  # A view must be of the same kind as its base.
                return args[0]._like()
        if func._schema.is_mutable and isinstance(args[0], cls):
            _refuse_change(str(func))
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.dequantize(str(func)), (args, kwargs or {}))
        return func(*args, **kwargs)


def _refuse_change(operation: str) -> NoReturn:
    raise RuntimeError(f"A quantized weight can't be changed in place ({operation}): change the float model instead.")


# A handler returns None for a use that has no kernel, which then runs on float values.


def _is_matrix(weight: Any, transposed: bool) -> bool:
    return isinstance(weight, MatrixTensor) and weight.dim() == 2 and weight.transposed == transposed


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    return weight.matrices[0].linear(input, bias) if _is_matrix(weight, transposed=False) else None


def _matmul(input: Any, other: Any, **options: Any) -> Tensor | None:
    if options or isinstance(input, MatrixTensor) == isinstance(other, MatrixTensor):
        return None
    if _is_matrix(other, transposed=True):
        return other.matrices[0].linear(input)
    if _is_matrix(input, transposed=False) and other.dim() > 1:
        return input.matrices[0].linear(other.mT).mT
    if isinstance(other, MatrixTensor) and other.transposed and input.dim() == 3 and len(input) == len(other.matrices):
        return torch.stack([matrix.linear(rows) for matrix, rows in zip(other.matrices, input, strict=True)])
    return None


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: Any) -> Tensor | None:
    if options or input.shape != mat2.shape[1:] or not _is_matrix(mat2, transposed=True):
        return None
    return mat2.matrices[0].linear(mat1, input)


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *of_training: Any, **named: Any
) -> Tensor | None:
    if max_norm is not None or not _is_matrix(weight, transposed=False):
        return None
    return weight.matrices[0].rows(input).to(weight.dtype)


def _convolve(
    input: Tensor, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor | None:
    if not getattr(weight, "window", ()) or groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
        return None
    axes = len(weight.window)
    parts = [(part,) if isinstance(part, int) else tuple(part) for part in (stride, padding, dilation)]
    window = Window(weight.window, *(part * axes if len(part) == 1 else part for part in parts))
    return weight.matrices[0].convolve(input, bias, window)


def _index(weight: Any, index: Any) -> Tensor | None:
    is_number = type(index) is int or (type(index) is Tensor and index.dim() == 0 and index.dtype != torch.bool)
    if not (is_number and weight.stacked):
        return None
    return MatrixTensor([weight.matrices[index]], weight.dtype, weight.transposed)


def _assign(target: Any, *args: Any) -> None:
    """It would otherwise change a temporary float copy, and be lost."""
    if isinstance(target, MatrixTensor):
        _refuse_change("assignment")


def _transpose(weight: MatrixTensor, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    last = weight.dim() - 1
    flips = {dim0 % weight.dim(), dim1 % weight.dim()} == {last - 1, last} and not weight.window
    return weight._like(flip=True) if flips else None


def _to(weight: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    kwargs.pop("copy", None)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if not isinstance(weight, MatrixTensor):
        return weight.to(device, dtype)
    if not (dtype := dtype or weight.dtype).is_floating_point:
        return None
    matrices = weight.matrices if device is None else _moved(weight.matrices, find_device(device), weight.window)
    if dtype == weight.dtype and matrices == weight.matrices:
        return weight
    return MatrixTensor(matrices, dtype, weight.transposed, weight.stacked, weight.window)


def _to_gpu(kind: str, weight: Any, device: Any = None, *options: Any, **named_options: Any) -> Tensor | None:
    return _to(weight, f"{kind}:{device}" if isinstance(device, int) else device or kind)


def _moved(matrices: Sequence[Matrix], device: torch.device, window: tuple[int, ...]) -> tuple[Matrix, ...]:
    return tuple(move(matrix, device, convolves=bool(window)) for matrix in matrices)


def _set_data(weight: Any, new: Any) -> bool | None:
    """How `Module.to` changes a parameter, so that all who hold it see the change."""
    if not isinstance(new, MatrixTensor):
        _refuse_change("assignment")
    if not isinstance(weight, MatrixTensor):
        raise RuntimeError("A float tensor can't take the data of a quantized weight: assign the weight itself.")
    stays = weight.device == new.device
    vars(weight).update(vars(new._like()))
    if stays:
        return None
    torch._C._swap_tensor_impl(weight, new._like())  # torch's own setter knows only some devices.
    return True


def _copy(weight: Any, source: Any, non_blocking: bool = False) -> Tensor | None:
    """`load_state_dict` from another quantized model."""
    kinds = {(type(tensor), tensor.shape, getattr(tensor, "transposed", None)) for tensor in (weight, source)}
    if len(kinds) > 1:
        return None
    weight.matrices = _moved(source.matrices, weight.device, weight.window)
    return weight


_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **dict.fromkeys((F.conv1d, F.conv2d), _convolve),
    **dict.fromkeys(
        (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm), _matmul
    ),
    torch.addmm: _addmm,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _assign,
    **dict.fromkeys((Tensor.T.__get__, Tensor.t, torch.t, Tensor.transpose, torch.transpose), _transpose),  # type: ignore[attr-defined]
    Tensor.mT.__get__: lambda weight: _transpose(weight, -2, -1),  # type: ignore[attr-defined]
    Tensor.to: _to,
    Tensor.cpu: lambda weight, **options: _to(weight, "cpu"),
    Tensor.cuda: partial(_to_gpu, "cuda"),
    Tensor.xpu: partial(_to_gpu, "xpu"),
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    torch._has_compatible_shallow_copy_type: lambda weight, new: type(weight) is type(new) or None,
    Tensor.float: lambda weight: _to(weight, torch.float32),
    Tensor.bfloat16: lambda weight: _to(weight, torch.bfloat16),
    Tensor.half: lambda weight: _to(weight, torch.float16),
    Tensor.clone: lambda weight, **options: weight._like(),
    Tensor.copy_: _copy,
}
