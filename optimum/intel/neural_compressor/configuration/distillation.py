"""`DistillationConfig` and its two criteria, with the arguments of Neural Compressor 2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from .names import checks_keywords
from .values import read_flag, read_rate


@dataclass(frozen=True)
class Tap:
    """A module, and which of its outputs is meant: a key, an index, a function, or None for the first."""

    name: str
    pick: Any = None


@checks_keywords
class KnowledgeDistillationLossConfig:
    """Each pair is for the labels first, and the teacher's logits second."""

    def __init__(
        self,
        temperature: float = 1.0,
        loss_types: Sequence[str] = ("CE", "CE"),
        loss_weights: Sequence[float] = (0.5, 0.5),
    ) -> None:
        self.temperature = read_rate("temperature", temperature)
        self.loss_types = _read_types(loss_types, [("CE", "MSE"), ("CE", "KL", "MSE")])
        self.loss_weights = _read_weights(loss_weights, 2)


@checks_keywords
class IntermediateLayersKnowledgeDistillationLossConfig:
    """Each mapping is `[(name,)]` for both models, or `[(student's,), (teacher's,)]`."""

    def __init__(
        self,
        layer_mappings: Sequence[Any] = (),
        loss_types: Sequence[str] = (),
        loss_weights: Sequence[float] = (),
        add_origin_loss: bool = False,
    ) -> None:
        if isinstance(layer_mappings, str) or not layer_mappings:
            raise ValueError("layer_mappings must list at least one layer, such as [[('encoder.layer.0',)]].")
        count, self.layer_mappings = len(layer_mappings), list(layer_mappings)
        self.loss_types = _read_types(loss_types or ["MSE"] * count, [("MSE", "KL", "L1")] * count)
        self.loss_weights = _read_weights(loss_weights or [1 / count] * count, count)
        self.add_origin_loss = read_flag("add_origin_loss", add_origin_loss)
        self.taps()

    def taps(self) -> list[tuple[Tap, Tap]]:
        """The student's and the teacher's."""
        return [_read_mapping(mapping) for mapping in self.layer_mappings]


@checks_keywords
class DistillationConfig:
    """Without `teacher_model`, the training set needs a column `teacher_logits`."""

    def __init__(self, teacher_model: Any = None, criterion: Any = None, optimizer: Any = None) -> None:
        if not (teacher_model is None or isinstance(teacher_model, nn.Module)):
            raise TypeError(f"teacher_model must be a model, not {teacher_model!r}: load it with from_pretrained.")
        criterion = KnowledgeDistillationLossConfig() if criterion is None else criterion
        if not isinstance(
            criterion, KnowledgeDistillationLossConfig | IntermediateLayersKnowledgeDistillationLossConfig
        ):
            raise TypeError(
                f"criterion={criterion!r} is not supported: use KnowledgeDistillationLossConfig or "
                "IntermediateLayersKnowledgeDistillationLossConfig."
            )
        if optimizer not in (None, {"SGD": {"learning_rate": 0.0001}}):  # Neural Compressor's default.
            raise ValueError("optimizer is not supported: the trainer's TrainingArguments choose it.")
        self.teacher_model = teacher_model
        self.criterion: Any = criterion


def _read_mapping(mapping: Any) -> tuple[Tap, Tap]:
    sides = [mapping] if isinstance(mapping, str) else mapping
    if isinstance(sides, list | tuple) and len(sides) in (1, 2):
        sides = [(side,) if isinstance(side, str) else side for side in sides]
        if all(isinstance(side, list | tuple) and len(side) in (1, 2) and isinstance(side[0], str) for side in sides):
            return Tap(*sides[0]), Tap(*sides[-1])
    raise ValueError(f"{mapping!r} in layer_mappings must be [(name,)] or [(student's name,), (teacher's name,)].")


def _read_types(values: Any, choices: Sequence[tuple[str, ...]]) -> list[str]:
    if not isinstance(values, list | tuple) or len(values) != len(choices):
        raise ValueError(f"loss_types={values!r} must be a list of {len(choices)}.")
    for value, allowed in zip(values, choices, strict=True):
        if value not in allowed:
            raise ValueError(f"{value!r} in loss_types={values!r} is not supported: use one of {', '.join(allowed)}.")
    return list(values)


def _read_weights(values: Any, count: int) -> list[float]:
    is_list = isinstance(values, list | tuple) and len(values) == count
    if not (is_list and all(isinstance(each, int | float) and 0 <= each < math.inf for each in values) and any(values)):
        raise ValueError(f"loss_weights={values!r} must be {count} numbers, none negative and not all zero.")
    return list(values)
