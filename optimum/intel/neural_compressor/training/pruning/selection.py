"""Which layers a plan prunes."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...configuration.pruning_plan import PATTERN_LOCK, Pattern, PruningPlan
from ...nn.bundles import HEADS, Layer, find_bundles
from ...notices import say_once
from .groups import Blocks, Heads, PruningGroup

PRUNABLE = (nn.Linear, Conv1D, nn.Conv1d, nn.Conv2d)


def find_groups(model: Any, plan: PruningPlan) -> list[PruningGroup]:
    layers = [Layer(name, module) for name, module in model.named_modules() if isinstance(module, PRUNABLE)]
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    # The last layer gives the model's answer. Pruning one that is tied would prune the embeddings too.
    layers = [layer for layer in layers[:-1] if layer.module.weight not in tables]
    layers = [layer for layer in layers if any(kind in type(layer.module).__name__ for kind in plan.types)]
    for expression in plan.names:
        if not any(re.search(expression, layer.name) for layer in layers):
            examples = ", ".join(layer.name for layer in layers[:6]) or "none"
            raise ValueError(
                f"{expression!r} in op_names matches no layer that can be pruned. Those are of the types "
                f"{list(plan.types)}, and never the model's last; their names begin with: {examples}."
            )
    for expression in plan.excluded_names:
        if not any(re.search(expression, name) for name, _ in model.named_modules()):
            raise ValueError(f"{expression!r} in excluded_op_names matches no module of {type(model).__name__}.")
    allowed = {layer.name for layer in layers if not _matches(plan.excluded_names, layer)}
    layers = [layer for layer in layers if layer.name in allowed and _matches(plan.names or ("",), layer)]
    if not layers:
        raise ValueError(
            f"No layer is left to prune by op_names={list(plan.names)}, excluded_op_names={list(plan.excluded_names)} "
            f"and pruning_op_types={list(plan.types)}."
        )
    if plan.criterion == PATTERN_LOCK:
        return [Blocks(layer, Pattern("1x1")) for layer in layers]
    return _heads(model, layers, allowed) if plan.pattern.is_heads else _blocks(layers, plan.pattern)


def _matches(expressions: tuple[str, ...], layer: Layer) -> bool:
    return any(re.search(expression, layer.name) for expression in expressions)


def _heads(model: Any, chosen: list[Layer], allowed: set[str]) -> list[PruningGroup]:
    groups: list[PruningGroup] = [
        Heads(bundle)
        for bundle in find_bundles(model)
        if bundle.kind == HEADS
        and any(layer in chosen for layer in bundle.layers)
        and all(layer.name in allowed for layer in bundle.layers)
    ]
    if not groups:
        raise ValueError(f"pattern='mha' finds no attention heads in the chosen layers of {type(model).__name__}.")
    return groups


def _blocks(layers: list[Layer], pattern: Pattern) -> list[PruningGroup]:
    misfits = [
        layer for layer in layers if layer.outputs % (pattern.outputs or 1) or layer.inputs % (pattern.inputs or 1)
    ]
    if misfits:
        example = f"{misfits[0].name}, with {misfits[0].outputs} outputs and {misfits[0].inputs} inputs"
        if len(misfits) == len(layers):
            raise ValueError(f"pattern={pattern.name!r} divides none of the chosen layers, such as {example}.")
        say_once(f"{len(misfits)} layers stay dense, since pattern={pattern.name!r} does not divide them: {example}.")
    return [Blocks(layer, pattern) for layer in layers if layer not in misfits]
