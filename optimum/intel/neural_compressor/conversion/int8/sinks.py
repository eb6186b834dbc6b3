"""Keeps float the layers before a choice of attention sinks that is so close that rounding changes it.

Many models give a few tokens massive activations, for attention to rest on. Most take the same tokens whatever the
noise. ModernBERT picks among the filler words of a text, and a token that is picked by mistake, or missed, gets a
wholly different output. No layer has much error of its own: that of all layers before the choice adds up. Finer scales
only make it rarer, and even bfloat16 does it.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ...nn.observed import ObservedMatrix
from ...notices import say_once
from ..model.dummy_inputs import text_inputs
from ..model.targets import Target
from .input_group import InputGroup

MASSIVE = 30  # times the median norm of a layer's input rows
JUMP = 4  # A sink has moved if its norm changes by this factor.
NOISE = 0.03  # On each input of each layer. It is more than int8 adds, so that few tokens are enough.
TEXTS = 32

# The norms of the rows that each layer was given, by the layer and the number of its call, in the order of the calls.
Norms = dict[tuple[Target, int], torch.Tensor]


def spare_unstable_sinks(model: Any, groups: list[InputGroup], inputs: dict[str, Any] | None) -> list[InputGroup]:
    """Returns the groups that may be rounded. Their targets must be observed, and `inputs` are those of the probe."""
    if inputs is None or not any(map(_has_massive_rows, groups)) or not _has_an_output_for_each_token(model, inputs):
        return groups
    earlier = _before_moved_sinks(model, [target for group in groups for target in group.targets], inputs["input_ids"])
    free = [group for group in groups if not group.settings.weight.dtype]
    spared = {target for group in free if earlier.intersection(group.targets) for target in group.targets}
    if not spared:
        return groups
    spared |= {target for group in free for target in group.targets if target.is_table}
    for target in spared:
        target.why_float = "rounding it moves attention sinks"
    say_once(
        f"{len(spared)} layers of {type(model).__name__} stay float, which is slower and larger, because rounding them "
        "changes which tokens become attention sinks, and so those tokens' outputs. If you only pool the outputs, "
        'op_type_dict={"Linear": {"weight": {"dtype": "int8"}}} quantizes them too.'
    )
    return [group for group in groups if spared.isdisjoint(group.targets)]


def _has_massive_rows(group: InputGroup) -> bool:
    """Half of it will do: the sinks of other texts may be larger."""
    return group.is_reached and group.largest_norm > MASSIVE / 2 * float(group.sample.rows.norm(dim=1).median())


def _has_an_output_for_each_token(model: Any, inputs: dict[str, Any]) -> bool:
    """A moved sink changes little but its own token, so it does not harm a classifier of whole texts."""
    ids = inputs.get("input_ids")
    if ids is None or ids.dim() != 2 or model.can_generate() or inputs.keys() != text_inputs(model, ids).keys():
        return False

    def shapes(ids: torch.Tensor) -> list[torch.Size]:
        outputs = model(**text_inputs(model, ids))
        parts = outputs.values() if isinstance(outputs, Mapping) else outputs
        return [part.shape for part in parts if torch.is_tensor(part)]

    return shapes(ids) != shapes(ids[:, ids.shape[1] // 2 :])


def _before_moved_sinks(model: Any, targets: list[Target], ids: torch.Tensor) -> set[Target]:
    """The layers that run before the last one in whose inputs noise moves a sink, on texts that are like `ids`."""
    texts, words = ids.cpu().repeat(TEXTS, 1), ids[0, :-1]
    generator = torch.Generator().manual_seed(0)
    texts[:, :-1].random_(int(words.min()), int(words.max()) + 1, generator=generator)
    inputs, targets = text_inputs(model, texts.to(ids.device)), [target for target in targets if not target.stacked]
    exact, noisy = (_norms(model, targets, inputs, noise) for noise in (0, NOISE))
    moved = (index for index, call in enumerate(exact) if _has_moved(exact[call], noisy.get(call)))
    return {target for target, _ in list(exact)[: max(moved, default=0)]}


def _norms(model: Any, targets: list[Target], inputs: dict[str, Any], noise: float) -> Norms:
    norms: Norms = {}
    calls: Counter[Target] = Counter()
    generator = torch.Generator().manual_seed(0)

    def note(target: Target, matrix: ObservedMatrix, x: torch.Tensor) -> None:
        calls[target] += 1
        norms[target, calls[target]] = x.float().norm(dim=-1).flatten().cpu()

    for target in targets:
        target.observed[0].on_input = partial(note, target)
        if noise:
            scales = 1 + noise * torch.randn(target.inputs, generator=generator)
            target.observed[0].column_scales = scales.to(target.device)
    try:
        model(**inputs)
    finally:
        for target in targets:
            target.observed[0].on_input = target.observed[0].column_scales = None
    return norms


def _has_moved(exact: torch.Tensor, noisy: torch.Tensor | None) -> bool:
    if noisy is None or noisy.shape != exact.shape or not len(exact):  # An expert may be given other tokens.
        return False
    larger, smaller = exact.maximum(noisy), exact.minimum(noisy)
    return bool(((larger > MASSIVE * exact.median()) & (larger > JUMP * smaller)).any())
