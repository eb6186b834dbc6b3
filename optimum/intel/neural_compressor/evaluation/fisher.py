"""Backward passes whose gradients show how much a model's output depends on each value inside it.

The labels are drawn from the model's own predictions. The gradients' second moments are then the Fisher information,
which is the curvature of the KL divergence from the model as it is.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..nn.observed import GradientObserver, ObservedMatrix


def backpropagate(
    model: Any,
    inputs: dict[str, Any],
    observers: Mapping[ObservedMatrix, GradientObserver],
    seed: int,
    positions: slice | None = None,
) -> None:
    """Runs one window forward and back, for the outputs at `positions`. Each observer sees its matrix's gradients."""
    generator = torch.Generator().manual_seed(seed)
    start = torch.zeros((), requires_grad=True, device=model.device)
    with frozen(model), ExitStack() as undo, torch.enable_grad():
        for table in (module for module in model.modules() if isinstance(module, torch.nn.Embedding)):
            undo.enter_context(table.register_forward_hook(lambda table, ids, rows: rows + start))
        for matrix, observer in observers.items():
            matrix.on_gradient = observer
            undo.callback(setattr, matrix, "on_gradient", None)
        output = model(**inputs)
        values = output[0] if positions is None else output[0][:, positions]
        if getattr(output, "logits", None) is output[0] and values.shape[-1] > 1:
            gradient = values.detach().softmax(-1)
            draws = torch.rand((*values.shape[:-1], 1), generator=generator).to(values.device)
            labels = torch.searchsorted(gradient.cumsum(-1), draws).clamp_(max=values.shape[-1] - 1)
            gradient.scatter_add_(-1, labels, -torch.ones_like(draws))
        else:  # The curvature of the squared error.
            gradient = torch.randn(values.shape, generator=generator).to(values.device)
        values.backward(gradient)


@contextmanager
def frozen(model: Any) -> Iterator[None]:
    """No gradient is computed for, or left on, the user's parameters."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
