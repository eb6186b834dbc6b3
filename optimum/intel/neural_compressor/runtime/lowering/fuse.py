"""Folding into a product what follows it: an activation, a gate, and a sum. Each saves a pass over its results."""

import numpy as np

from ...kernels.library import PANEL
from ..graph import Columns, Graph, Node
from ..structs import Function

ACTIVATIONS = (Function.SILU, Function.GELU_TANH, Function.GELU, Function.RELU, Function.QUICK_GELU)


def fuse(graph: Graph, roots: list[Columns]) -> None:
    """A linear node has `parts`, each a weight and its first output. A second multiplies the first."""
    nodes = graph.ancestors(roots)
    uses = _uses(graph, roots, nodes)

    def private(columns: Columns, kind: str) -> Node | None:
        """The node of a run of columns that nothing else reads."""
        is_run = (np.diff(columns) == 1).all() and (uses[columns] == 1).all()
        return graph.node_of(columns, kind) if is_run else None

    def product(columns: Columns) -> Node | None:
        node = private(columns, "linear")
        if not node or len(node.inputs) > 1 or (skipped := int(columns[0]) - node.first) % PANEL:
            return None
        parts = tuple((held, first + skipped) for held, first in node.options["parts"])
        return Node("linear", 0, 0, node.inputs, node.options | {"parts": parts})

    def is_plain(node: Node) -> bool:
        return len(node.options["parts"]) == 1 and "activation" not in node.options

    for node in (node for node in nodes if node.kind == "map"):
        function = node.options["function"]
        for first, second in zip(node.inputs, node.inputs[::-1], strict=True):
            linear, other = product(first), product(second)
            if linear and function in ACTIVATIONS and is_plain(linear):
                inputs, options = linear.inputs, linear.options | {"activation": function}
            elif linear and other and function == Function.MULTIPLY and is_plain(other) and _can_gate(linear, other):
                inputs, options = (
                    linear.inputs,
                    linear.options | {"parts": linear.options["parts"] + other.options["parts"]},
                )
            elif linear and function == Function.ADD and _is_row(graph, second):
                inputs, options = [*linear.inputs, second], linear.options
            elif function == Function.ADD and private(first, "map") and graph.operands(first, Function.MULTIPLY):
                node.inputs = [*(graph.operands(first, Function.MULTIPLY) or ()), second]
                node.options = {"function": Function.MULTIPLY_ADD}
                break
            else:
                continue
            node.kind, node.inputs, node.options = "linear", inputs, options
            break

    nodes = graph.ancestors(roots)
    uses = _uses(graph, roots, nodes)
    for node in (node for node in nodes if node.kind == "linear"):  # Other nodes may have taken over a part.
        read = np.flatnonzero(uses[node.columns])
        node.options = node.options | {"span": (int(read[0]) // PANEL * PANEL, int(read[-1]) + 1)}


def _uses(graph: Graph, roots: list[Columns], nodes: list[Node]) -> np.ndarray:
    read = [*roots, *(columns for node in nodes for columns in node.inputs)]
    return np.bincount(np.concatenate(read), minlength=graph.width)


def shares_input(one: Node, other: Node) -> bool:
    return one.options["staging"] == other.options["staging"] and np.array_equal(one.inputs[0], other.inputs[0])


def _can_gate(gate: Node, up: Node) -> bool:
    return len(gate.options["parts"]) == 1 and shares_input(gate, up)


def _is_row(graph: Graph, columns: Columns) -> bool:
    node = graph.node_of(columns)
    return node is not None and node.kind not in ("parameter", "number") and bool((np.diff(columns) == 1).all())
