"""Float weights that report how a model uses them."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from ..kernels.matrix import Matrix, Window, check_ids, convolve_floats

# 16-bit values are widened to float32 only while in use, and this many at a time.
WIDENED_VALUES = 1 << 21


class StopForward(Exception):
    """Ends a forward pass that has shown all that was wanted of it."""


class GradientObserver(Protocol):
    def add_product(self, x: torch.Tensor, of_outputs: torch.Tensor, of_inputs: torch.Tensor) -> None:
        """A product's inputs, and the gradients of its outputs and inputs; each [tokens, width]."""

    def add_lookup(self, ids: torch.Tensor, of_rows: torch.Tensor) -> None:
        """A lookup's ids [tokens], and the gradients of its rows."""


class ObservedMatrix(Matrix):
    """Stands for diag(row_scales) values diag(column_scales). The values are never changed, or kept in memory."""

    def __init__(self, read: Callable[[], torch.Tensor], outputs: int, inputs: int, device: torch.device) -> None:
        self.read, self.outputs, self.inputs, self.device = read, outputs, inputs, device
        self.row_scales: torch.Tensor | None = None
        self.column_scales: torch.Tensor | None = None
        self.on_input: Callable[[ObservedMatrix, torch.Tensor], None] | None = None
        self.on_gradient: GradientObserver | None = None
        self.other_use: str | None = None

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.on_input:
            self.on_input(self, x)
        x = x if self.column_scales is None else x * self.column_scales
        y = _Product.apply(x, self) if torch.is_grad_enabled() and x.requires_grad else self.product(x)
        y = y if self.row_scales is None else y * self.row_scales
        return y if bias is None else y + bias

    def convolve(self, x: torch.Tensor, bias: torch.Tensor | None, window: Window) -> torch.Tensor:
        if self.on_input:
            self.on_input(self, x.movedim(1, -1))
        return convolve_floats(x, self.dequantize(), bias, window)

    def product(self, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(x[..., 0].numel(), self.outputs, dtype=torch.float32)
        rows = x.detach().reshape(-1, self.inputs).float()
        for span, values in self.slices():
            torch.mm(rows, values.T, out=y[:, span])
        return y.view(*x.shape[:-1], self.outputs).to(x.dtype)

    def slices(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Stretches of outputs, with their float32 values. Each overwrites the one before."""
        values = self.read()
        if values.dtype == torch.float32:
            yield slice(None), values
            return
        step = max(1, WIDENED_VALUES // self.inputs)
        widened = torch.empty_like(values[:step], dtype=torch.float32)
        for first in range(0, self.outputs, step):
            part = values[first : first + step]
            yield slice(first, first + step), widened[: len(part)].copy_(part)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        check_ids(ids.cpu(), self.outputs)
        rows = self.read()[ids].float()
        if (observer := self.on_gradient) and torch.is_grad_enabled():
            rows.requires_grad_().register_hook(lambda of: observer.add_lookup(ids.flatten(), of.flatten(0, -2)))
            return rows.clone()
        return rows

    def floats(self) -> torch.Tensor:
        """In the stored type, if there are no scales."""
        values = self.read()
        values = values if self.row_scales is None else values * self.row_scales[:, None]
        return values if self.column_scales is None else values * self.column_scales

    def dequantize(self) -> torch.Tensor:
        return self.floats().float()

    def dequantize_for(self, operation: str) -> torch.Tensor:
        self.other_use = operation
        return self.dequantize()


class _Product(torch.autograd.Function):
    """Reads the weight again for the backward pass. Autograd would keep a float32 copy of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, matrix: ObservedMatrix) -> torch.Tensor:
        ctx.matrix = matrix
        if matrix.on_gradient:
            ctx.save_for_backward(x)
        return matrix.product(x).detach()  # A view, which models couldn't change in place, would not do.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        matrix = ctx.matrix
        of_outputs = gradient.reshape(-1, matrix.outputs)
        of_inputs = of_outputs.new_zeros(len(of_outputs), matrix.inputs)
        for span, values in matrix.slices():
            of_inputs.addmm_(of_outputs[:, span], values)
        if matrix.on_gradient:
            matrix.on_gradient.add_product(ctx.saved_tensors[0].reshape(-1, matrix.inputs), of_outputs, of_inputs)
        return of_inputs.view(*gradient.shape[:-1], matrix.inputs), None
