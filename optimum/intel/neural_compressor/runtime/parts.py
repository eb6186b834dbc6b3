"""Single modules as native code sees them. Each is checked here, before a pointer to it is taken."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels.library import TYPE_CODES, Linear, Projection, Vector
from ..kernels.native import NativeMatrix
from ..kernels.ordered import OrderedMatrix
from ..kernels.scaled import ScaledMatrix
from ..kernels.sparse import SparseMatrix
from ..nn.layers import QuantizedConv1D, QuantizedLinear
from ..weight import Rounding
from .structs import LANES, Norm
from .trace import Unsupported

# In the order of `Activation` in csrc/kernels.h.
ACTIVATIONS = (F.silu, partial(F.gelu, approximate="tanh"), F.gelu, F.relu, lambda x: x * (1.702 * x).sigmoid())
OnKernels = NativeMatrix | SparseMatrix


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def is_norm(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", None) == 1


def is_projection(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", None) == 2


def is_packed(module: Any) -> bool:
    is_quantized = type(module) in (QuantizedLinear, QuantizedConv1D)
    return is_quantized and isinstance(_columns(module.weight.matrices[0]), OnKernels)


def is_ordered(module: Any) -> bool:
    """Only a decoder's blocks put their inputs in order natively."""
    return isinstance(module.weight.matrices[0], OrderedMatrix)


def _columns(matrix: Any) -> Any:
    return matrix.inner if isinstance(matrix, OrderedMatrix) else matrix


class Parts:
    """Makes the structures, and keeps alive what they point to."""

    def __init__(self) -> None:
        self.matrices: list[OnKernels] = []
        self.parameters: list[torch.Tensor] = []
        self._storages: list[torch.Tensor] = []
        self._orders: dict[bytes, torch.Tensor] = {}

    def vector(self, parameter: torch.Tensor | None, *shape: int) -> Vector:
        if parameter is None:
            return Vector()
        usable = type(parameter) is nn.Parameter and parameter.is_cpu and parameter.is_contiguous()
        require(
            usable and parameter.shape == shape and parameter.dtype in TYPE_CODES, "a norm, bias or router is unusual"
        )
        self.parameters.append(parameter)
        self._storages.append(parameter.detach())  # Even if its `data` is replaced.
        return Vector(parameter.data_ptr(), TYPE_CODES[parameter.dtype])

    def matrix(self, matrix: Any, bias: torch.Tensor | None = None) -> Linear:
        columns, order = _columns(matrix), None
        require(isinstance(columns, OnKernels), "some of its layers are not on our kernels")
        self.matrices.append(columns)
        if columns is not matrix:  # Equal orders get one address.
            order = self._orders.setdefault(matrix.order.numpy().tobytes(), matrix.order).data_ptr()
        return Linear(columns.struct, self.vector(bias, matrix.outputs), order)

    def linear(self, module: Any) -> Linear:
        is_scaled = isinstance(getattr(getattr(module, "weight", None), "matrices", [None])[0], ScaledMatrix)
        require(not is_scaled, "some layers multiply their inputs by scales that were not folded")
        require(is_packed(module), "some layers of its blocks are float, or have code of their own")
        return self.matrix(module.weight.matrices[0], module.bias)

    def projection(self, module: Any) -> Projection:
        linear = self.linear(module)
        require(not is_ordered(module), "a layer takes its inputs in another order (act-order)")
        projection = self.matrices[-1].projection()
        require(projection.rounding != Rounding.TWICE, "a layer rounds its inputs twice")
        projection.linear = linear
        return projection

    def norm(self, module: Any, size: int) -> Norm:
        """What kind it is shows in what it makes of a constant row."""
        epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        require(epsilon and size % LANES == 0, f"its widths are not multiples of {LANES}, or a norm is unusual")
        weight, bias = self.vector(module.weight, size), self.vector(getattr(module, "bias", None), size)
        values = module.weight.float()
        signs = torch.tensor([1.0, -1.0]).repeat(size // 2)

        def response(row: torch.Tensor) -> torch.Tensor:
            row = 100 * row.to(module.weight.dtype)[None, None]
            return (module.forward(row) - module.forward(-row)).float().flatten() / 2

        factors = response(signs) * signs
        centered = response(torch.ones(size)).norm() < factors.norm() / 2
        offset = (factors - values).mean().round()
        return Norm(weight, bias, bool(centered), epsilon, float(offset))


def activation_code(function: Any) -> int:
    x = torch.linspace(-30, 30, 601)
    y = function(x.clone())
    for code, known in enumerate(ACTIVATIONS):
        if y.shape == x.shape and torch.allclose(y, known(x), atol=1e-5):  # type: ignore[operator]
            return code
    raise Unsupported(f"its activation is {type(function).__name__}")
