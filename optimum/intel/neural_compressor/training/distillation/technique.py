"""Distillation, as the trainer sees it."""

from typing import Any

import torch

from ...configuration.distillation import DistillationConfig, KnowledgeDistillationLossConfig
from ...model_files import Source, public_name
from ..probing import evaluating
from ..technique import ForwardPass, Technique, TrainingRun
from .layers import LayersLoss
from .logits import COLUMN, LogitsLoss
from .teacher import Teacher, check_labels


class Distillation(Technique):
    name = "distillation"
    columns = (COLUMN,)

    def __init__(self, config: Any) -> None:
        if not isinstance(config, DistillationConfig):
            raise TypeError(f"distillation_config must be a DistillationConfig of optimum-inc, not {type(config)}.")
        self.config, criterion = config, config.criterion
        self.is_on_logits = isinstance(criterion, KnowledgeDistillationLossConfig)
        self.needs_labels = bool(criterion.loss_weights[0] if self.is_on_logits else criterion.add_origin_loss)
        self.layers: LayersLoss | None = None

    def prepare(self, model: Any, run: TrainingRun) -> None:
        given, criterion = self.config.teacher_model, self.config.criterion
        is_stored = self.is_on_logits and COLUMN in run.first_columns
        if given is None and not is_stored:
            alternative = f", or a column {COLUMN} in the training set" if self.is_on_logits else ""
            raise ValueError(f"Distillation needs a teacher_model{alternative}.")
        if given is not None and self.is_on_logits:
            check_labels(given, model)
        self.mix: LogitsLoss | LayersLoss
        if self.is_on_logits:
            teacher = None if is_stored else Teacher(given, model, run)
            self.mix = LogitsLoss(criterion, model, teacher, run.compare_logits)
        else:
            self.mix = self.layers = LayersLoss(criterion, model, Teacher(given, model, run))
        inputs = next(run.batches())
        with evaluating(model):  # Whatever does not fit shows now.
            self.before_forward()
            outputs = model(**inputs)
            self.mix(
                torch.zeros((), device=next(model.parameters()).device), ForwardPass(inputs, run.first_columns, outputs)
            )
        if self.layers:
            self.layers.place_bridges(run.args.device)

    def before_forward(self) -> None:
        if self.layers:
            self.layers.student_taps.open()

    def loss(self, loss: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        return self.mix(loss, batch)

    def before_update(self, step: int, learning_rate: float) -> None:
        if self.layers:
            self.layers.update_bridges(learning_rate)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self.layers.state_dict() if self.layers else {}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if self.layers:
            self.layers.load_state_dict(state)

    def facts(self) -> dict[str, Any]:
        teacher = self.config.teacher_model
        return {
            "teacher_model_name_or_path": public_name(Source.of(teacher).name) if teacher is not None else None,
            "temperature": getattr(self.config.criterion, "temperature", None),
        }
