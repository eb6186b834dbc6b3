"""What PyTorch's arithmetic is in a graph. True and false are one and zero, and whole numbers are floats."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..graph import Columns, require
from ..structs import Function as Fn
from .patterns import Builder

Rule = Callable[..., Any]


def _clamp(graph: Builder, x: Columns, min: Any = None, max: Any = None) -> Columns:
    x = x if min is None else graph.map(Fn.MAXIMUM, x, min)
    return x if max is None else graph.map(Fn.MINIMUM, x, max)


def _divide(graph: Builder, x: Columns, y: Columns, rounding_mode: str | None = None) -> Columns:
    require(rounding_mode != "trunc", "it divides with truncation, which has no native op")
    return graph.map(Fn.FLOOR, graph.map(Fn.DIVIDE, x, y)) if rounding_mode else graph.over(x, y)


def _softplus(graph: Builder, x: Columns, beta: Any = 1.0, threshold: Any = None) -> Columns:
    require(threshold is None or graph.number_of(threshold) == 20, "its softplus has an unusual threshold")
    scaled = graph.map(Fn.SOFTPLUS, graph.times(x, beta))
    return graph.over(scaled, beta) if isinstance(beta, np.ndarray) else scaled


def _negate(graph: Builder, x: Columns) -> Columns:
    return graph.map(Fn.EQUAL, x, 0)


def _plain(function: Fn) -> Rule:
    return lambda graph, *operands: graph.map(function, *operands)


_SAME_NAMES = "SILU RELU EXP EXPM1 LOG LOG1P TANH SIGMOID SQRT ABS FLOOR ERF SIN COS MAXIMUM MINIMUM WHERE"
# Each takes the columns of its operands, broadcast.
ELEMENTWISE: dict[str, Rule] = {
    **{name.lower(): _plain(Fn[name]) for name in _SAME_NAMES.split()},
    "add": lambda graph, x, y, alpha=1: graph.plus(x, graph.times(y, alpha)),
    "sub": lambda graph, x, y, alpha=1: graph.map(Fn.SUBTRACT, x, graph.times(y, alpha)),
    "rsub": lambda graph, x, y, alpha=1: graph.map(Fn.SUBTRACT, y, graph.times(x, alpha)),
    "mul": Builder.times,
    "div": _divide,
    "floor_divide": lambda graph, x, y: _divide(graph, x, y, "floor"),
    "neg": lambda graph, x: graph.times(x, -1),
    "pow": Builder.power,
    "rsqrt": lambda graph, x: graph.power(x, -0.5),
    "reciprocal": lambda graph, x: graph.map(Fn.DIVIDE, 1, x),
    "gelu": lambda graph, x, approximate="none": graph.map(Fn.GELU if approximate == "none" else Fn.GELU_TANH, x),
    "softplus": _softplus,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda graph, x, max: _clamp(graph, x, max=max),
    "masked_fill": lambda graph, x, mask, value: graph.map(Fn.WHERE, mask, value, x),
    "lt": _plain(Fn.LESS),
    "le": _plain(Fn.LESS_OR_EQUAL),
    "gt": lambda graph, x, y: graph.map(Fn.LESS, y, x),
    "ge": lambda graph, x, y: graph.map(Fn.LESS_OR_EQUAL, y, x),
    "eq": _plain(Fn.EQUAL),
    "ne": lambda graph, x, y: _negate(graph, graph.map(Fn.EQUAL, x, y)),
    "logical_not": _negate,
}
# For tensors of bool only.
LOGICAL: dict[str, Rule] = {
    "bitwise_not": _negate,
    "bitwise_and": _plain(Fn.MINIMUM),
    "bitwise_or": _plain(Fn.MAXIMUM),
}


def _top_k(graph: Builder, x: Columns, count: int) -> list[Columns]:
    return np.split(graph.add("top_k", 2 * len(x) * count, x, size=x.shape[1], count=count), 2)


def _softmax(graph: Builder, x: Columns) -> Columns:
    return graph.add("softmax", x.size, x, size=x.shape[1])


# Each takes [groups, size] columns, and gives a vector for each group.
REDUCTIONS: dict[str, Rule] = {
    "sum": Builder.total,
    "mean": lambda graph, x: graph.times(graph.add("reduce", len(x), x, greatest=False), 1 / x.shape[1]),
    "amax": lambda graph, x: graph.add("reduce", len(x), x, greatest=True),
    "max": lambda graph, x: _top_k(graph, x, 1),
    "argmax": lambda graph, x: _top_k(graph, x, 1)[1],
    "softmax": _softmax,
}


def top_k(graph: Builder, x: Columns, count: int, largest: bool) -> list[Columns]:
    require(largest, "it picks the smallest values, which has no native op")
    return _top_k(graph, x, count)


def vector_norm(graph: Builder, x: Columns, order: float) -> Columns:
    require(order in (1, 2), f"it takes a norm of order {order}, which has no native op")
    terms = graph.map(Fn.ABS, x.ravel()) if order == 1 else graph.power(x.ravel(), 2)
    total = graph.total(terms.reshape(x.shape))
    return total if order == 1 else graph.power(total, 0.5)


def cast(graph: Builder, x: Columns, before: torch.dtype, after: torch.dtype) -> Columns:
    if after == torch.bool:
        return _negate(graph, _negate(graph, x))
    require(after.is_floating_point or not before.is_floating_point, "it turns floats into whole numbers")
    require(not after.is_floating_point or after.itemsize > 1, "it rounds to floats of 8 bits")
    return x
