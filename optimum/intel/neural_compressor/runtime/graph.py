"""What a block does to one token: nodes that each give some numbered columns, and read any columns of earlier nodes.

Reshaping, slicing and joining only rearrange column numbers, so they leave no trace here.
"""

import bisect
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .structs import Function

Columns = np.ndarray  # int64, of one dimension


class Unsupported(Exception):
    """Its message ends the sentence "... runs layer by layer, which is slower, because"."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Source(NamedTuple):
    """Where a call finds a tensor that a program reads."""

    kind: str
    key: Any = None
    shape: tuple[int, ...] = ()  # For one token of an input, or one sequence of a state.


class Storage(NamedTuple):
    """Where an attention's keys and values lie. `key` is that of a cache layer, or of those that blocks share."""

    kind: str  # cache, derived, temporary, memory or shared
    key: Any
    heads: int
    key_size: int
    value_size: int


@dataclass(eq=False)
class Node:
    kind: str
    first: int
    width: int
    inputs: list[Columns]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> Columns:
        return np.arange(self.first, self.first + self.width)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.width = 0
        self._firsts: list[int] = []
        self._known: dict[Hashable, Node] = {}

    def add(self, kind: str, width: int, *inputs: Columns, **options: Any) -> Columns:
        """The same operation on the same columns is the same node."""
        key = (kind, width, *(columns.tobytes() for columns in inputs), *options.items())
        if key not in self._known:
            self._known[key] = node = Node(kind, self.width, width, [columns.ravel() for columns in inputs], options)
            self.nodes.append(node)
            self._firsts.append(self.width)
            self.width += width
        return self._known[key].columns

    def number(self, value: float, width: int = 1) -> Columns:
        return self.add("number", 1, value=float(value)).repeat(width)

    def at(self, column: int) -> Node:
        return self.nodes[bisect.bisect_right(self._firsts, column) - 1]

    def node_of(self, columns: Columns, kind: str | None = None) -> Node | None:
        """The node that gives all of them, if one does and is of that kind."""
        node = self.at(int(columns.min()))
        return node if columns.max() < node.first + node.width and kind in (None, node.kind) else None

    def nodes_of(self, columns: Columns) -> list[Node]:
        if node := self.node_of(columns):
            return [node]
        return [self.nodes[index - 1] for index in np.unique(np.searchsorted(self._firsts, columns, side="right"))]

    def number_of(self, columns: Columns) -> float | None:
        node = self.node_of(columns, "number")
        return node.options["value"] if node else None

    def operands(self, columns: Columns, function: Function) -> list[Columns] | None:
        """What `function` was applied to, for these columns, if that is how they were made."""
        node = self.node_of(columns, "map")
        if node is None or node.options["function"] != function:
            return None
        return [operand[columns - node.first] for operand in node.inputs]

    def ancestors(self, roots: Iterable[Columns]) -> list[Node]:
        """The nodes that `roots` need, each after those that it reads."""
        found = {node for columns in roots for node in self.nodes_of(columns)}
        waiting = list(found)
        while waiting:
            new = {source for columns in waiting.pop().inputs for source in self.nodes_of(columns)} - found
            found |= new
            waiting += new
        return sorted(found, key=lambda node: node.first)

    def outline(self, roots: Iterable[Columns]) -> list[tuple[Any, ...]]:
        """Equal for two graphs that do the same."""
        return [(node.kind, node.width, node.options) for node in self.ancestors(roots)]
