"""Adding arithmetic to a graph. Where a step completes a norm, a rotation or an activation, it becomes that."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..graph import Columns, Graph
from ..structs import Function

ACTIVATIONS: dict[Function, Callable[..., Any]] = {
    Function.SILU: F.silu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.GELU: F.gelu,
    Function.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
}
# What models spell those out with.
SMOOTH: dict[Function, Callable[..., Any]] = {
    Function.ADD: torch.add,
    Function.MULTIPLY: torch.mul,
    Function.POWER: torch.pow,
    Function.TANH: torch.tanh,
    Function.SIGMOID: torch.sigmoid,
    Function.ERF: torch.erf,
}
LONGEST_SPELLING = 9  # steps
MOST_ADDED_ONE_BY_ONE = 16

Operand = Columns | float


class Builder(Graph):
    def map(self, function: Function, *operands: Operand) -> Columns:
        width = max(len(operand) for operand in operands if isinstance(operand, np.ndarray))
        inputs = [each if isinstance(each, np.ndarray) else self.number(each, width) for each in operands]
        return self.add("map", width, *inputs, function=function)

    def plus(self, left: Columns, right: Operand) -> Columns:
        right = right if isinstance(right, np.ndarray) else self.number(right, len(left))
        for a, b in ((left, right), (right, left)):
            if self.number_of(b) == 0:
                return a
            for pattern in (self._rotation, self._biased_norm):
                if (found := pattern(a, b)) is not None:
                    return found
        return self.map(Function.ADD, left, right)

    def times(self, left: Columns, right: Operand) -> Columns:
        right = right if isinstance(right, np.ndarray) else self.number(right, len(left))
        for a, b in ((left, right), (right, left)):
            if self.number_of(b) == 1:
                return a
            for pattern in (self._norm, self._weighted_norm):
                if (found := pattern(a, b)) is not None:
                    return found
        return self._as_activation(self.map(Function.MULTIPLY, left, right))

    def over(self, left: Columns, right: Columns) -> Columns:
        if number := self.number_of(right):
            return self.times(left, 1 / number)
        root = self.operands(right, Function.SQRT)
        if root and (found := self._norm(left, self.power(root[0], -0.5))) is not None:
            return found
        return self.map(Function.DIVIDE, left, right)

    def power(self, base: Columns, exponent: Operand) -> Columns:
        number = self.number_of(exponent) if isinstance(exponent, np.ndarray) else exponent
        if number in (2, 3):
            return self.map(Function.MULTIPLY, base, base if number == 2 else self.power(base, 2))
        return self.map(Function.SQRT, base) if number == 0.5 else self.map(Function.POWER, base, exponent)

    def total(self, groups: Columns) -> Columns:
        """The sum of each row of [groups, size]."""
        count, size = groups.shape
        if size > MOST_ADDED_ONE_BY_ONE or count <= size or (size > 1 and groups[0, 1] == groups[0, 0] + 1):
            return self.add("reduce", count, groups, greatest=False)
        total = None
        for term in groups.T:  # Whole vectors, such as the results of experts.
            if factors := self.operands(term, Function.MULTIPLY):
                total = self.map(Function.MULTIPLY_ADD, *factors, 0.0 if total is None else total)
            else:
                total = term if total is None else self.plus(total, term)
        return np.asarray(total)

    def norm(self, groups: Columns, epsilon: float, centered: bool) -> Columns:
        return self.add("norm", groups.size, groups, size=groups.shape[1], epsilon=epsilon, centered=centered, offset=0)

    def _with_number(self, columns: Columns, function: Function) -> tuple[Columns, float] | None:
        operands = self.operands(columns, function) or []
        for other, number in zip(operands, map(self.number_of, operands[::-1]), strict=True):
            if number is not None:
                return other, number
        return None

    def _averaged(self, means: Columns) -> tuple[Columns, Columns] | None:
        """If these are means: the groups that were averaged, and which group each is of."""
        scaled = self._with_number(means, Function.MULTIPLY)
        node = scaled and self.node_of(scaled[0], "reduce")
        if not scaled or not node or node.options["greatest"]:
            return None
        groups = node.inputs[0].reshape(node.width, -1)
        return (groups, scaled[0] - node.first) if math.isclose(scaled[1] * groups.shape[1], 1) else None

    def _norm(self, x: Columns, factor: Columns) -> Columns | None:
        root = self.operands(factor, Function.POWER)
        shifted = root and self.number_of(root[1]) == -0.5 and self._with_number(root[0], Function.ADD)
        if not shifted or not (averaged := self._averaged(shifted[0])):
            return None
        (squares, group), size = averaged, averaged[0].shape[1]
        in_order = np.arange(len(squares)).repeat(size)
        factors = self.operands(squares.ravel(), Function.MULTIPLY)
        if not factors or not all(map(np.array_equal, (*factors, group), (x, x, in_order))):
            return None
        difference = self.operands(x, Function.SUBTRACT)
        mean = difference and self._averaged(difference[1])
        if difference and mean and np.array_equal(mean[0].ravel(), difference[0]) and np.array_equal(mean[1], in_order):
            return self.norm(mean[0], shifted[1], centered=True)
        return self.norm(x.reshape(-1, size), shifted[1], centered=False)

    def _fits_norm(self, x: Columns, parameter: Columns, inputs: int) -> Any:
        node = self.node_of(x, "norm")
        if not node or len(node.inputs) != inputs or not self.node_of(parameter, "parameter"):
            return None
        if not np.array_equal(x, node.columns):
            return None
        groups = parameter.reshape(-1, node.options["size"])
        steps = np.diff(groups[:, 0])
        return node if (np.diff(groups) == 1).all() and (steps == steps[:1]).all() and (steps >= 0).all() else None

    def _weighted_norm(self, x: Columns, weight: Columns) -> Columns | None:
        weight, offset = self._with_number(weight, Function.ADD) or (weight, 0)
        node = self._fits_norm(x, weight, inputs=1)
        return node and self.add("norm", len(x), *node.inputs, weight, **node.options | {"offset": offset})

    def _biased_norm(self, x: Columns, bias: Columns) -> Columns | None:
        node = self._fits_norm(x, bias, inputs=2)
        return node and self.add("norm", len(x), *node.inputs, bias, **node.options)

    def _rotation(self, straight: Columns, crossed: Columns) -> Columns | None:
        """x * cos + cat(-x2, x1) * sin"""
        first, second = self.operands(straight, Function.MULTIPLY), self.operands(crossed, Function.MULTIPLY)
        if not first or not second or not self.node_of(first[1], "external"):
            return None
        size = len(np.unique(first[1]))
        if size % 2 or len(straight) % size:
            return None
        x, cosines, turned, sines = (columns.reshape(-1, size) for columns in (*first, *second))
        negated = self._with_number(turned[:, : size // 2].ravel(), Function.MULTIPLY)
        if not negated or negated[1] != -1 or (cosines != cosines[0]).any() or (sines != sines[0]).any():
            return None
        if (negated[0] != x[:, size // 2 :].ravel()).any() or (turned[:, size // 2 :] != x[:, : size // 2]).any():
            return None
        return self.add("rope", x.size, x, cosines[0], sines[0], size=size)

    def _as_activation(self, result: Columns) -> Columns:
        """Models spell one activation in many ways, so it is known by its curve."""
        grid = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e3, 1e3])]).double()
        for x in self._smooth_sources(result, 3):
            curve = self._curve(result, x, grid, LONGEST_SPELLING)
            for function, activation in ACTIVATIONS.items():
                if curve is not None and torch.allclose(curve, activation(grid), atol=1e-7, rtol=1e-7):
                    return self.map(function, x)
        return result

    def _smooth_sources(self, columns: Columns, depth: int) -> Iterator[Columns]:
        for operand in (self.operands(columns, Function.MULTIPLY) if depth else None) or []:
            yield operand
            yield from self._smooth_sources(operand, depth - 1)

    def _curve(self, columns: Columns, x: Columns, grid: torch.Tensor, depth: int) -> torch.Tensor | None:
        if np.array_equal(columns, x):
            return grid
        if (number := self.number_of(columns)) is not None:
            return torch.full_like(grid, number)
        node = self.node_of(columns, "map")
        if not depth or not node or node.options["function"] not in SMOOTH:
            return None
        curves = []
        for operand in node.inputs:
            if (curve := self._curve(operand[columns - node.first], x, grid, depth - 1)) is None:
                return None
            curves.append(curve)
        return SMOOTH[node.options["function"]](*curves)
