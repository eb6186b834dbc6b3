"""Running a model that is in training, without a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Without dropout, observers or gradients."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for module in modes:
            if hasattr(module, "reshard"):  # FSDP leaves its outermost weights gathered for a backward pass.
                module.reshard()
