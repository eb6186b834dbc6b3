"""Giving each node operands of the form that its op reads: groups of evenly spaced values from one node."""

import math
from typing import NamedTuple

import numpy as np

from ..graph import Columns, Graph, Node, require

CONSTANTS = ("parameter", "number")
GIVEN = (*CONSTANTS, "input", "external")


class View(NamedTuple):
    """Value i of group g is column `offset + g * group_step + i * step` of the node."""

    node: Node
    offset: int
    group_step: int
    step: int


def strides(columns: Columns, size: int) -> tuple[int, int] | None:
    """The steps between groups of `size` and within them, if both are even."""
    groups = columns.reshape(-1, size)
    across = int(groups[1, 0] - groups[0, 0]) if len(groups) > 1 else 0
    along = int(groups[0, 1] - groups[0, 0]) if size > 1 else 1
    expected = groups[0, 0] + across * np.arange(len(groups))[:, None] + along * np.arange(size)
    return (across, along) if min(across, along) >= 0 and (groups == expected).all() else None


def longest_run(columns: Columns) -> int:
    """A size of groups that may be evenly spaced."""
    steps = np.diff(columns)
    breaks = np.flatnonzero(steps != steps[:1])
    return math.gcd(int(breaks[0]) + 1, len(columns)) if len(breaks) else len(columns)


class Operands:
    """Where columns don't lie as an op needs them, a "copy" node gathers them first."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.views: dict[Node, list[View]] = {}
        self.sizes: dict[Node, int] = {}  # Of a map's groups.

    def of(self, node: Node) -> list[View]:
        if node not in self.views:
            self.views[node] = self._find(node)
        return self.views[node]

    def sources(self, node: Node) -> list[Node]:
        return self.graph.nodes_of(node.inputs[0]) if node.kind == "copy" else [view.node for view in self.of(node)]

    def view(self, columns: Columns, size: int | None = None, dense: bool = True, barred: tuple[str, ...] = ()) -> View:
        """`barred` are the kinds of node that the op can't read."""
        size = size or len(columns)
        node, steps = self.graph.node_of(columns), strides(columns, size)
        if node and steps and node.kind not in barred and not (dense and steps[1] != 1):
            return View(node, int(columns[0]) - node.first, *steps)
        return View(self.copy(columns), 0, size, 1)

    def copy(self, columns: Columns, **options: int) -> Node:
        return self.graph.at(int(self.graph.add("copy", len(columns), columns, **options)[0]))

    def _find(self, node: Node) -> list[View]:
        kind, inputs, options = node.kind, node.inputs, node.options
        size = options.get("size")
        if kind == "map":
            whole = [each for each in inputs if self.graph.node_of(each) and strides(each, longest_run(each))]
            self.sizes[node] = size = math.gcd(node.width, *map(longest_run, whole))
            return [self.view(each, size, dense=False) for each in inputs]
        if kind in ("take", "put"):
            sizes = [size, options["count"], options["count"]]
            return [self.view(each, length, dense=False) for each, length in zip(inputs, sizes, strict=False)]
        if kind == "merge":
            return [self.view(each, 1) for each in inputs]
        if kind == "norm":
            return [self.view(each, size, barred=("number",)) for each in inputs]
        if kind == "convolve":
            views = [self.view(inputs[0], barred=GIVEN), *map(self.view, inputs[1:])]
            require(all(view.node.kind == "parameter" for view in views[1:]), "it computes its convolution's weights")
            return views
        if kind in ("attend", "attend_all", "remember", "delta_rule", "scan"):
            sizes = [size, size, options["value_size"], 1, 1][kind == "remember" :]
            return [self.view(each, length, barred=GIVEN) for each, length in zip(inputs, sizes, strict=False)]
        if kind == "experts":
            rows = self.view(inputs[0], len(inputs[0]) // len(inputs[1]), barred=CONSTANTS)
            return [rows, self.view(inputs[1], barred=CONSTANTS)]
        if kind == "reduce":
            size = len(inputs[0]) // node.width
        return [self.view(each, size, barred=CONSTANTS) for each in inputs]
