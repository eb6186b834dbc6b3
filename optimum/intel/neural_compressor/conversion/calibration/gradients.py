"""Backward passes whose gradients show how much a model's output depends on each value inside it.

The labels are drawn from the model's own predictions. The gradients' second moments are then the Fisher information,
which is the curvature of the KL divergence from the model as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..model.probe import run
from ..offload.heap import trim_heap
from ..ranks import Ranks


def backpropagate(model: Any, samples: list[torch.Tensor], ranks: Ranks, seed: int, purpose: str) -> Iterator[int]:
    """Runs this rank's samples forward and back, and yields the index of each. Observed matrices see the gradients."""
    own = ranks.own(range(len(samples)))
    with _gradients_from_embeddings(model):
        for index in ranks.progress(own, f"Measuring {purpose}", "window"):
            generator = torch.Generator().manual_seed(seed + index)
            with torch.enable_grad():
                output = run(model, samples[index][None])
            values, are_logits = output[0], getattr(output, "logits", None) is output[0]
            if are_logits and values.shape[-1] > 1:
                gradient = values.detach().softmax(-1)
                draws = torch.rand((*values.shape[:-1], 1), generator=generator).to(values.device)
                labels = torch.searchsorted(gradient.cumsum(-1), draws).clamp_(max=values.shape[-1] - 1)
                gradient.scatter_add_(-1, labels, -torch.ones_like(draws))
            else:  # The curvature of the squared error.
                gradient = torch.randn(values.shape, generator=generator).to(values.device)
            values.backward(gradient)
            del output, values, gradient
            trim_heap()
            yield index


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


@contextmanager
def _gradients_from_embeddings(model: Any) -> Iterator[None]:
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    start = torch.zeros((), requires_grad=True, device=model.device)
    hooks = [table.register_forward_hook(lambda table, ids, rows: rows + start) for table in tables]
    try:
        with frozen(model):
            yield
    finally:
        for hook in hooks:
            hook.remove()
