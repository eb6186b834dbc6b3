"""int8 weights whose zero blocks of 4 outputs by 1 input are skipped. The layout is described in csrc/sparse.h."""

import secrets
import weakref
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ..weight import QuantizedWeight, Rounding
from . import library
from .int8 import make_projection, project
from .matrix import PackedMatrix
from .native import is_traced, needs_gradient

BLOCK_OUTPUTS = QUAD = 4
INDEX_BYTES = 2 * QUAD
MOST_INPUTS = 1 << 15
# The share of blocks that are not zero, up to which this kernel beats the dense one: see docs/benchmarks.md.
MOST_DENSITY = 0.3

# The op is given a key, since checking a matrix's indices would take longer than its product.
_matrices: "weakref.WeakValueDictionary[int, SparseMatrix]" = weakref.WeakValueDictionary()


class SparseMatrix(PackedMatrix):
    name = "native"

    def __init__(self, weight: QuantizedWeight, rounding: Rounding, is_table: bool) -> None:
        super().__init__(weight, rounding, is_table)
        blocks = _blocks(weight)
        rows, inputs = blocks.any(-1).nonzero(as_tuple=True)
        counts = rows.bincount(minlength=len(blocks))
        self.starts = F.pad((counts + QUAD - 1).div(QUAD, rounding_mode="floor").cumsum(0), (1, 0)).int()
        places = torch.arange(len(rows)) + (QUAD * self.starts[:-1] - (counts.cumsum(0) - counts))[rows]
        indices = torch.zeros(QUAD * int(self.starts[-1]), dtype=torch.int16)
        values = torch.zeros(len(indices), BLOCK_OUTPUTS, dtype=torch.int8)
        indices[places], values[places] = inputs.short(), blocks[rows, inputs]
        parts = indices.view(torch.int8).view(-1, INDEX_BYTES), values.view(-1, QUAD, BLOCK_OUTPUTS).mT.flatten(1)
        self.quads = torch.cat(parts, dim=1)
        self.scales = F.pad(weight.scales[:, 0].float(), (0, -self.outputs % library.PANEL))
        self.totals = blocks.sum(1).flatten().float()
        self.multipliers = None if (given := self.input_scales.multipliers) is None else given.detach().clone()
        held = (self.quads, self.starts, self.scales, self.totals, self.multipliers)
        self.nbytes = sum(part.nbytes for part in held if part is not None)
        group = self.inputs + -self.inputs % library.SPAN
        self.struct = library.Weight(None, self.outputs, self.inputs, 8, group, 0, 0)
        self.key = secrets.randbits(62)
        _matrices[self.key] = self

    @staticmethod
    def pays(weight: QuantizedWeight) -> bool:
        if weight.zero_points is not None or weight.inputs > MOST_INPUTS or weight.outputs < library.PANEL:
            return False
        # A few rows tell most dense weights, at next to no cost.
        sample = weight.select(slice(None, None, max(1, weight.outputs // 64)))
        if (sample.codes() != weight.scheme.middle_code).float().mean() > 2 * MOST_DENSITY:
            return False
        return bool(_blocks(weight)[: weight.outputs // BLOCK_OUTPUTS].any(-1).float().mean() <= MOST_DENSITY)

    def projection(self) -> library.Projection:
        scales = self.input_scales
        projection = make_projection(self.struct, self.totals, self.multipliers, scales.scale or 0.0, scales.zero_point)
        projection.sparse[:] = [part.data_ptr() for part in (self.quads, self.starts, self.scales)]
        return projection

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if needs_gradient(x, bias) or is_traced(x):
            return project_sparse_op(x, bias, self.key, self.outputs)
        return project(x, bias, self.projection())

    def unpack(self) -> QuantizedWeight:
        inputs = self.quads[:, :INDEX_BYTES].contiguous().view(torch.int16).long()
        values = self.quads[:, INDEX_BYTES:].unflatten(1, (BLOCK_OUTPUTS, QUAD)).mT
        rows = torch.repeat_interleave(self.starts.diff().long())[:, None].expand_as(inputs)
        blocks = torch.zeros(len(self.starts) - 1, self.inputs, BLOCK_OUTPUTS, dtype=torch.int8)
        blocks.index_put_((rows, inputs), values, accumulate=True)  # The zeros that fill a quad name input 0.
        codes = blocks.mT.flatten(0, 1)[: self.outputs].contiguous().view(torch.uint8) ^ self.scheme.middle_code
        weight = QuantizedWeight.from_codes(
            self.scheme, codes, self.scales[: self.outputs, None].to(self.scale_dtype), None
        )
        return replace(weight, input_scales=self.input_scales)


def _blocks(weight: QuantizedWeight) -> torch.Tensor:
    """int8 [block rows of whole panels, inputs, outputs of a block]"""
    signed = (weight.codes() ^ weight.scheme.middle_code).view(torch.int8)
    return F.pad(signed, (0, 0, 0, -weight.outputs % library.PANEL)).unflatten(0, (-1, BLOCK_OUTPUTS)).mT


def _matrix(key: int) -> SparseMatrix:
    if key not in _matrices:
        raise ValueError("A graph with a sparse int8 layer runs only in the process that traced it.")
    return _matrices[key]


@torch.library.custom_op("optimum_inc::project_sparse", mutates_args=())
def project_sparse_op(x: torch.Tensor, bias: torch.Tensor | None, key: int, outputs: int) -> torch.Tensor:
    return project(x, bias, _matrix(key).projection())


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.matrix = _matrix(inputs[2])


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_bias = gradient.reshape(-1, ctx.matrix.outputs).sum(0) if ctx.needs_input_grad[1] else None
    return gradient @ ctx.matrix.dequantize().to(gradient.dtype), of_bias, None, None


project_sparse_op.register_autograd(_backward, setup_context=_remember)
project_sparse_op.register_fake(lambda x, bias, key, outputs: x.new_empty((*x.shape[:-1], outputs)))
