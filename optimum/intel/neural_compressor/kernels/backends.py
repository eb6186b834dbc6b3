"""The table of back ends."""

from dataclasses import replace

from ..notices import say_once
from ..weight import QuantizedWeight, Rounding
from .aten import AtenMatrix
from .int8 import Int8Matrix
from .matrix import PackedMatrix
from .native import NativeMatrix, native_obstacle
from .ordered import OrderedMatrix
from .portable import PortableMatrix
from .sparse import SparseMatrix

# Fastest first. The last takes anything.
BACKENDS: tuple[type[PackedMatrix], ...] = (NativeMatrix, AtenMatrix, PortableMatrix)


def pack(
    weight: QuantizedWeight, *, rounding: Rounding = Rounding.ONCE, is_table: bool = False, convolves: bool = False
) -> PackedMatrix:
    """`is_table` says that rows will be looked up, as in an embedding."""
    if weight.input_order is not None:
        weight.check_rounding(rounding)
        inner = pack(replace(weight, input_order=None), rounding=rounding, is_table=is_table, convolves=convolves)
        return OrderedMatrix(inner, weight.input_order)
    if reason := native_obstacle():
        say_once(f"running on PyTorch's ops, with float activations and much slower, because {reason}.")
    backend = next(backend for backend in BACKENDS if backend.obstacle(weight, is_table) is None)
    if backend is NativeMatrix and rounding.is_whole:
        backend = SparseMatrix if not (is_table or convolves) and SparseMatrix.pays(weight) else Int8Matrix
    return backend(weight, rounding, is_table)
