"""How much each group's rounding harms the model, and so the order in which tuning raises them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ...nn.observed import StopForward
from .input_group import InputGroup, Level

# The arguments and keywords of one call of a model.
ModelCall = tuple[tuple[Any, ...], dict[str, Any]]
FEWEST_SAMPLES = 16


@contextmanager
def recording(model: nn.Module, calls: list[ModelCall], stop: bool = False) -> Iterator[None]:
    """Keeps the first calls that run the whole model and can be repeated. With `stop`, nothing runs after those."""

    def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if sum(map(_samples, calls)) >= FEWEST_SAMPLES:
            if stop:
                raise StopForward
        elif kwargs.get("encoder_outputs") is None and not any(isinstance(value, Cache) for value in kwargs.values()):
            calls.append((args, dict(kwargs)))

    with model.register_forward_pre_hook(keep, with_kwargs=True), suppress(StopForward):
        yield


def sensitivities(
    model: nn.Module, groups: list[InputGroup], calls: list[ModelCall], dtype: Any
) -> dict[InputGroup, float]:
    """The error of the model's output for each unit of a group's own, with all other groups in float."""
    for group in groups:
        group.install(None, dtype)
    exact = _outputs(model, calls)
    found = {}
    for group in groups:
        group.install(group.level, dtype)
        harm = float((_outputs(model, calls) - exact).square().sum().nan_to_num(torch.inf))
        found[group] = harm / max(_error(group, group.level), 1e-12)
        group.install(None, dtype)
    return found


def order_of_raising(groups: list[InputGroup], sensitivity: Mapping[InputGroup, float]) -> list[InputGroup]:
    """A group stands once for each step of its ladder. Float is so much slower that all other steps come first."""
    steps = []
    for group in groups:
        for level, higher in zip(group.ladder, group.ladder[1:], strict=False):
            # What is left to gain within int8 only falls along a ladder, so its steps stay in order.
            floor = 0 if higher is None else _error(group, group.ladder[-2])
            steps.append((higher is None, -sensitivity.get(group, 1) * (_error(group, level) - floor), group))
    return [group for *_, group in sorted(steps, key=lambda step: step[:2])]


def _error(group: InputGroup, level: Level) -> float:
    return 0 if level is None else group.fit(level).error


def _samples(call: ModelCall) -> int:
    return next((len(x) for x in (*call[0], *call[1].values()) if torch.is_tensor(x) and x.dim()), 1)


def _outputs(model: nn.Module, calls: list[ModelCall]) -> torch.Tensor:
    """The first output of each call that is not a loss, without padding."""
    found = [torch.zeros(0)]
    for args, kwargs in calls:
        result = model(*args, **kwargs)
        parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        if (output := next((part for part in parts if torch.is_tensor(part) and part.dim()), None)) is not None:
            mask = kwargs.get("decoder_attention_mask" if "decoder_input_ids" in kwargs else "attention_mask")
            is_padded = torch.is_tensor(mask) and mask.shape == output.shape[:2]  # type: ignore[union-attr]
            found.append((output[mask != 0] if is_padded else output).float().flatten().cpu())
    return torch.cat(found)
