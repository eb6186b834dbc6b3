"""Distillation on logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ...configuration.distillation import KnowledgeDistillationLossConfig
from ...conversion.int8.padding import IGNORED_LABEL
from ..technique import ForwardPass, Inputs
from .losses import distance
from .teacher import Teacher

COLUMN = "teacher_logits"
FAR_BELOW = -1e4  # A logit that takes no part in a softmax.
Logits = Sequence[torch.Tensor]


def soft_loss(config: KnowledgeDistillationLossConfig, students: Logits, teachers: Logits) -> torch.Tensor:
    """Each side is one tensor of logits, or those of start and end."""
    temperature, pairs = config.temperature, zip(students, teachers, strict=True)
    losses = [
        distance(config.loss_types[1], student / temperature, teacher / temperature) for student, teacher in pairs
    ]
    return temperature**2 * torch.stack(losses).sum()


class LogitsLoss:
    def __init__(
        self,
        config: KnowledgeDistillationLossConfig,
        student: Any,
        teacher: Teacher | None,
        compare: Callable[[Logits, Logits], torch.Tensor],
    ) -> None:
        self.config, self.teacher, self.compare = config, teacher, compare
        model_config = getattr(student, "config", None)
        self.is_seq2seq = getattr(model_config, "is_encoder_decoder", False)
        classes = {each.__name__ for each in type(student).__mro__}
        self.is_causal = not self.is_seq2seq and not classes.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        self.model_config = model_config

    def __call__(self, loss: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        students = logits_of(batch.outputs, "student")
        if COLUMN in batch.columns or self.teacher is None:
            stored = batch.columns[COLUMN]
            teachers: Logits = stored.unbind(1) if len(students) == 2 and stored.dim() == 3 else [stored]
        else:
            teachers = logits_of(self.teacher(batch.inputs), "teacher")
        self._check(students, teachers)
        teachers = [each.to(students[0].device) for each in teachers]
        for_labels, for_teacher = self.config.loss_weights
        if self.config.loss_types[0] == "MSE" and for_labels:
            loss = _squared_error(students, batch.inputs)
        soft = self.compare(self._unpadded(students, batch.inputs), self._unpadded(teachers, batch.inputs))
        return (for_labels * loss + for_teacher * soft) / (for_labels + for_teacher)

    def _check(self, students: Logits, teachers: Logits) -> None:
        ours, theirs = ([list(each.shape) for each in side] for side in (students, teachers))
        if ours != theirs:
            raise ValueError(
                f"The teacher's logits have the shape {theirs}, and the student's {ours}: "
                "they need the same task, labels and vocabulary."
            )
        is_multi_label = getattr(self.model_config, "problem_type", None) in (
            "regression",
            "multi_label_classification",
        )
        if self.config.loss_types[1] != "MSE" and (is_multi_label or ours[0][-1] == 1):
            raise ValueError(
                f"loss_types={self.config.loss_types} takes a softmax, which regression and multi-label models "
                "don't have: use ['CE', 'MSE']."
            )

    def _unpadded(self, logits: Logits, inputs: Inputs) -> Logits:
        mask = inputs.get("decoder_attention_mask" if self.is_seq2seq and len(logits) == 1 else "attention_mask")
        if len(logits) == 2:  # Positions are the classes.
            return logits if mask is None else [each.masked_fill(mask == 0, FAR_BELOW) for each in logits]
        values, labels = logits[0], inputs.get("labels")
        if values.dim() != 3:
            return logits
        counts = torch.ones(values.shape[:2], dtype=torch.bool, device=values.device)
        if mask is not None and mask.shape == counts.shape:
            counts &= mask != 0
        if labels is not None and labels.shape == counts.shape:
            is_shifted = self.is_causal and "perm_mask" not in inputs  # XLNet's labels are in place already.
            counts &= (F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if is_shifted else labels) != IGNORED_LABEL
        return [values[counts]]


def logits_of(outputs: Any, whose: str) -> Logits:
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    if isinstance(outputs, list | tuple):
        return outputs
    for names in (["logits"], ["start_logits", "end_logits"]):
        if isinstance(outputs, dict) and all(name in outputs for name in names):
            return [outputs[name] for name in names]
    raise ValueError(f"The {whose} returns no logits: load it with the class of the task, which has a head.")


def _squared_error(logits: Logits, inputs: Inputs) -> torch.Tensor:
    values, labels = logits[0].float(), inputs.get("labels")
    if len(logits) > 1 or values.dim() != 2 or labels is None:
        raise ValueError("'MSE' as the first of loss_types needs one row of logits and a label for each example.")
    is_class = not labels.is_floating_point() and labels.numel() != values.numel()
    return F.mse_loss(values, (F.one_hot(labels, values.shape[1]) if is_class else labels).view_as(values).float())
