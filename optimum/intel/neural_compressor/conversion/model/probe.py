"""Running the model once, to see what its own code does with each weight."""

from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device

from ...evaluation.quick_check import is_language_model
from ...nn.observed import ObservedMatrix
from ...notices import say_once
from .dummy_inputs import MEDIA, dummy_inputs, text_inputs
from .targets import Target

# The KL that int8 activations may add in the head alone.
HEAD_TOLERANCE = 0.005


def is_causal(model: Any) -> bool:
    return is_language_model(type(model), getattr(model, "config", None))


def run(model: Any, ids: torch.Tensor) -> Any:
    return model(**text_inputs(model, ids.to(model.device)))


def probe(model: Any, targets: list[Target]) -> dict[str, Any] | None:
    """Corrects which side of fused experts is the input, and marks weights that would be dequantized at each step.

    Returns the inputs that it ran, or None if the model takes none that we can make.
    """
    inputs = _usable_inputs(model, targets)
    if inputs is None:
        return None
    last: tuple[Target, torch.Tensor] | None = None

    def note(target: Target, matrix: ObservedMatrix, x: torch.Tensor) -> None:
        nonlocal last
        if last and last[1] is x and last[0] is not target:
            target.leader = last[0]
        else:
            last = target, x
        if target.is_head and model.can_generate():
            _check_head(target, matrix, x)

    def run_once() -> None:
        for target in targets:
            for matrix in target.observe():
                matrix.on_input = partial(note, target)
        model(**inputs)

    run_once()
    if flipped := [target for target in targets if target.stacked and target.why_no_kernel()]:
        for target in flipped:
            target.transposed = not target.transposed
        run_once()
    for target in targets:
        target.why_float = target.why_no_kernel() or target.why_float
    return inputs


def _usable_inputs(model: Any, targets: list[Target]) -> dict[str, Any] | None:
    """Images and sound come in many shapes, so a guess at them may be wrong."""
    inputs = dummy_inputs(model)
    if targets:
        inputs = send_to_device(inputs, targets[0].device)
    if inputs is None or not inputs.keys() & set(MEDIA):
        return inputs
    try:
        for target in targets:
            target.observe()
        model(**inputs)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        say_once(f"{type(model).__name__} is not probed, since it does not take dummy inputs: {error}")
        return None
    return inputs


def _check_head(target: Target, matrix: ObservedMatrix, x: torch.Tensor) -> None:
    """Some models, GPT-2 among them, end in a few inputs hundreds of times the rest, which magnify any rounding."""
    x = x.reshape(-1, matrix.inputs)
    blocks = x.split(64, dim=1)
    steps = [block.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
    rounded = torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], dim=1)
    exact, rough = matrix.product(torch.cat([x, rounded])).log_softmax(1).chunk(2)
    if (exact.exp() * (exact - rough)).sum(1).mean() > HEAD_TOLERANCE:
        target.outlying_inputs = x
