"""Our kernels for activations with one scale a row or tensor. The layout is drawn in csrc/int8_rows.h."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F

from ..weight import QuantizedWeight, Rounding
from . import library, memory
from .matrix import Window
from .native import NativeMatrix, address, check_operands, checked_weight, gradients, is_traced, needs_gradient

# Past this, a sum could leave 32 bits.
MOST_INPUTS = 130_000


class Int8Matrix(NativeMatrix):
    def __init__(self, weight: QuantizedWeight, rounding: Rounding, is_table: bool) -> None:
        if weight.inputs > MOST_INPUTS:
            raise ValueError(f"int8 activations are for at most {MOST_INPUTS:,} inputs, not {weight.inputs:,}")
        super().__init__(weight, rounding, is_table)
        zeros = weight.scheme.middle_code if weight.zero_points is None else weight.zero_points[:, 0].long()
        sums = torch.cat([part.sum(1) for part in weight.codes().split(256)])
        self.totals = F.pad((sums - zeros * self.inputs).float(), (0, -self.outputs % library.PANEL))
        scales = self.input_scales
        self.multipliers = None if scales.multipliers is None else scales.multipliers.detach().clone()
        self.nbytes += self.totals.nbytes + (0 if self.multipliers is None else self.multipliers.nbytes)
        vectors, grid = (self.totals, self.multipliers), (scales.scale or 0.0, scales.zero_point)
        self.operands = (
            self.data,
            self.layout,
            *(part if part is None else memory.lend(part) for part in vectors),
            *grid,
        )
        self._projection = make_projection(self.struct, *vectors, *grid)

    def projection(self) -> library.Projection:
        return library.Projection.from_buffer_copy(self._projection)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if needs_gradient(x, bias) or is_traced(x):
            return project_op(x, bias, *self.operands)
        return project(x, bias, self.projection())

    def convolve(self, x: torch.Tensor, bias: torch.Tensor | None, window: Window) -> torch.Tensor:
        if needs_gradient(x, bias):
            return super().convolve(x, bias, window)
        if is_traced(x):
            return convolve_op(x, bias, *self.operands, [size for part in window for size in part])
        return _convolve(x, bias, self.projection(), window)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return super().rows(ids) if self.multipliers is None else super().rows(ids) * self.multipliers


def make_projection(
    weight: library.Weight, totals: torch.Tensor, multipliers: torch.Tensor | None, scale: float, zero_point: int
) -> library.Projection:
    """A `scale` of zero stands for TOKEN rounding."""
    rounding = Rounding.STATIC if scale else Rounding.TOKEN
    return library.Projection(
        library.Linear(weight), rounding, address(totals), address(multipliers), scale, zero_point
    )


def project(x: torch.Tensor, bias: torch.Tensor | None, projection: library.Projection) -> torch.Tensor:
    weight = projection.linear.weight
    bias = check_operands(x, bias, weight)
    projection.linear.bias.data = address(bias)
    floats = x.float().contiguous()
    y = floats.new_empty((*x.shape[:-1], weight.outputs))
    if rows := x.numel() // weight.inputs:
        pointers = ctypes.byref(projection), floats.data_ptr(), y.data_ptr()
        library.check(library.load().c.inc_project(*pointers, rows, torch.get_num_threads()))
    return y.to(x.dtype)


def _convolve(
    x: torch.Tensor, bias: torch.Tensor | None, projection: library.Projection, window: Window
) -> torch.Tensor:
    weight, (batch, channels, *sizes) = projection.linear.weight, x.shape
    output = window.output_sizes(x.shape, weight.inputs)
    bias = check_operands(x.new_empty(0, weight.inputs), bias, weight)
    projection.linear.bias.data = address(bias)
    floats = x.movedim(1, -1).float().contiguous()
    y = floats.new_empty((batch, *output, weight.outputs))
    # A sequence is an image of one line.
    parts = zip((sizes, output, *window), (1, 1, 1, 1, 0, 1), strict=True)
    geometry = library.Geometry(batch, channels, *((neutral, *part)[-2:] for part, neutral in parts))
    if batch:
        pointers = ctypes.byref(projection), ctypes.byref(geometry), floats.data_ptr(), y.data_ptr()
        library.check(library.load().c.inc_convolve(*pointers, torch.get_num_threads()))
    return y.to(x.dtype).movedim(-1, 1)


def _checked_projection(
    data: torch.Tensor, layout: list[int], totals: torch.Tensor, multipliers: torch.Tensor | None, *grid: Any
) -> library.Projection:
    """An op's arguments may come from a saved graph."""
    weight = checked_weight(data, layout)
    vectors = [(totals, weight.outputs + -weight.outputs % library.PANEL)]
    vectors += [] if multipliers is None else [(multipliers, weight.inputs)]
    fit = all(v.shape == (size,) and v.dtype == torch.float32 and v.is_cpu and v.is_contiguous() for v, size in vectors)
    if not fit or weight.bits != 8 or weight.group != weight.inputs + -weight.inputs % library.SPAN:
        raise ValueError(f"These are not the parts of an int8 layer of layout {layout}.")
    return make_projection(weight, totals, multipliers, *grid)


OPERANDS = (
    "Tensor x, Tensor? bias, Tensor data, int[] layout, Tensor totals, Tensor? multipliers, float scale, int zero"
)


@torch.library.custom_op("optimum_inc::project", mutates_args=(), schema=f"({OPERANDS}) -> Tensor")
def project_op(x: torch.Tensor, bias: torch.Tensor | None, *operands: Any) -> torch.Tensor:
    return project(x, bias, _checked_projection(*operands))


@torch.library.custom_op("optimum_inc::convolve", mutates_args=(), schema=f"({OPERANDS}, int[] window) -> Tensor")
def convolve_op(x: torch.Tensor, bias: torch.Tensor | None, *operands: Any) -> torch.Tensor:
    return _convolve(x, bias, _checked_projection(*operands[:-1]), _window(operands[-1]))


def _window(sizes: list[int]) -> Window:
    axes = len(sizes) // 4
    return Window(*(tuple(sizes[first : first + axes]) for first in range(0, len(sizes), axes)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, _, ctx.data, ctx.layout, _, ctx.multipliers, *_ = inputs


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_x, of_bias = gradients(gradient, ctx.data, ctx.layout, ctx.needs_input_grad[1])
    return of_x if ctx.multipliers is None else of_x * ctx.multipliers.to(of_x.dtype), of_bias, *[None] * 6


@convolve_op.register_fake
def _convolved_shape(x: torch.Tensor, bias: Any, data: Any, layout: list[int], *operands: Any) -> torch.Tensor:
    return x.new_empty((len(x), *_window(operands[-1]).output_sizes(x.shape, layout[1]), layout[0])).movedim(-1, 1)


project_op.register_autograd(_backward, setup_context=_remember)
project_op.register_fake(lambda x, bias, data, layout, *operands: x.new_empty((*x.shape[:-1], layout[0])))
