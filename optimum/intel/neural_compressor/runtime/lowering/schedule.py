"""Putting a graph's nodes into phases, and giving each result a place that lasts as long as it is needed."""

from collections import defaultdict
from dataclasses import dataclass, field

from ..graph import Node, require
from ..structs import ARENAS, LANES, PhaseKind, Space
from .fuse import shares_input
from .operands import GIVEN, Operands

PHASE_KINDS = {
    **{kind.name.lower(): kind for kind in PhaseKind if kind != PhaseKind.ROWS},
    "remember": PhaseKind.ATTEND,
}


@dataclass
class Stage:
    """A phase, in nodes. Only linear nodes are several."""

    kind: PhaseKind
    ops: list[Node]
    mains: list[Node] = field(default_factory=list)


def schedule(operands: Operands, nodes: list[Node], results: list[Node]) -> list[Stage]:
    """Row ops wait for the first phase that needs them, where their results can stay with one thread."""
    stages: list[Stage] = []
    done: set[Node] = set()
    ops: list[Node] = []

    def need(node: Node) -> None:
        require(node.kind != "shared", "it changes the keys that another block has shared")
        if node not in done and node.kind not in GIVEN:
            for source in operands.sources(node):
                need(source)
            done.add(node)
            ops.append(node)

    def is_ungated(node: Node) -> bool:
        return node.kind == "linear" and len(node.options["parts"]) == 1

    for node in nodes:
        if node in done or node.kind not in PHASE_KINDS:
            continue
        for source in operands.sources(node):
            need(source)
        mains = [node] + [
            other
            for other in nodes
            if other is not node and other not in done and is_ungated(node) and is_ungated(other)
            if len(other.inputs) == 1 and shares_input(node, other)
        ]
        done.update(mains)
        stages.append(Stage(PHASE_KINDS[node.kind], ops, mains))
        ops = []
        for merge in nodes:  # The next attention would overwrite what it reads.
            if merge.kind == "merge" and merge.inputs[0][0] == node.first:
                need(merge)
    for node in results:
        need(node)
    return stages + [Stage(PhaseKind.ROWS, ops)] * bool(ops)


def place(operands: Operands, stages: list[Stage], placed: dict[Node, tuple[Space, int]]) -> list[int]:
    """Adds a space and an offset to `placed` for each node. Returns the width of each space."""
    born: dict[Node, int] = {}
    last: dict[Node, int] = {}
    needs: dict[Node, Space] = defaultdict(lambda: Space.OWN)
    mixing = [stage.kind >= PhaseKind.ATTEND for stage in stages]
    for index, stage in enumerate(stages):
        for node in stage.ops + stage.mains:
            born[node] = last[node] = index
            if node in stage.mains:
                needs[node] = Space.PASS if mixing[index] else Space.CHUNK
            for number, source in enumerate(operands.sources(node)):
                if source not in born:
                    continue
                last[source] = index
                if born[source] < index:
                    space = Space.PASS if any(mixing[born[source] : index + 1]) else Space.CHUNK
                elif node in stage.ops or (stage.kind == PhaseKind.LINEAR and number == 0):
                    space = Space.OWN
                elif stage.kind == PhaseKind.ATTEND:
                    space = Space.NEAR
                else:
                    space = Space.PASS if mixing[index] else Space.CHUNK
                needs[source] = max(needs[source], space)

    widths = [0] * ARENAS
    taken: dict[Space, list[tuple[int, int, int]]] = defaultdict(list)  # first, end, last phase
    for node in born:
        if node in placed or node.kind in ("attend", "remember"):
            continue
        space, offset, width = needs[node], 0, node.width + -node.width % LANES
        for first, end, until in sorted(taken[space]):
            if until >= born[node] and first < offset + width:
                offset = max(offset, end)
        taken[space].append((offset, offset + width, last[node]))
        placed[node], widths[space] = (space, offset), max(widths[space], offset + width)
    return widths
