"""Distillation on the outputs of layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ...configuration.distillation import IntermediateLayersKnowledgeDistillationLossConfig, Tap
from ..ranks import average_, from_first_rank_
from ..technique import ForwardPass
from .losses import distance
from .teacher import Teacher


class Taps:
    """Hooks that live for one forward pass, so that evaluation and recomputation pay nothing."""

    def __init__(self, model: nn.Module, taps: Sequence[Tap], whose: str) -> None:
        modules = dict(model.named_modules())
        if unknown := [tap.name for tap in taps if tap.name not in modules]:
            blocks = [name for name in modules if name.rpartition(".")[2].isdigit()]
            raise ValueError(
                f"layer_mappings names {unknown[0]!r}, which the {whose} lacks. It has {blocks[:3]}, for one."
            )
        self.taps, self.modules, self.whose = taps, [modules[tap.name] for tap in taps], whose
        self.hooks, self.values = ExitStack(), dict[int, torch.Tensor]()

    def open(self) -> None:
        self.hooks.close()
        for index, module in enumerate(self.modules):
            self.hooks.enter_context(module.register_forward_hook(partial(self._note, index)))

    def close(self) -> list[torch.Tensor]:
        self.hooks.close()
        values, self.values = self.values, {}
        if silent := [tap.name for index, tap in enumerate(self.taps) if index not in values]:
            raise ValueError(f"layer_mappings names {silent[0]!r}, which the {self.whose}'s forward pass never calls.")
        return [values[index] for index in range(len(self.taps))]

    def _note(self, index: int, module: nn.Module, args: Any, output: Any) -> None:
        tap = self.taps[index]
        try:
            value = _pick(output, tap.pick)
        except (KeyError, IndexError):
            value = None
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"The output {tap.pick or 0!r} of the {self.whose}'s {tap.name!r} is not a tensor.")
        self.values[index] = value.clone()  # The model may go on to change it in place.


class LayersLoss:
    """The bridges are no part of the student, so they have an optimizer of their own, at the student's rate."""

    def __init__(
        self, config: IntermediateLayersKnowledgeDistillationLossConfig, student: Any, teacher: Teacher
    ) -> None:
        self.config, self.teacher = config, teacher
        ours, theirs = zip(*config.taps(), strict=True)
        self.student_taps, self.teacher_taps = Taps(student, ours, "student"), Taps(teacher.model, theirs, "teacher")
        self.bridges = nn.ModuleDict()
        self.optimizer: Any = None

    def __call__(self, loss: torch.Tensor, batch: ForwardPass) -> torch.Tensor:
        students = self.student_taps.close()
        self.teacher_taps.open()
        self.teacher(batch.inputs)
        teachers, mask = self.teacher_taps.close(), batch.inputs.get("attention_mask")
        if not self.config.add_origin_loss:  # DDP waits for a gradient from each parameter behind the outputs.
            loss = 0 * (loss + batch.outputs[next(iter(batch.outputs))].float().mean())
        for index, (student, teacher) in enumerate(zip(students, teachers, strict=True)):
            is_trained = any(p.requires_grad for p in self.student_taps.modules[index].parameters())
            if torch.is_grad_enabled() and is_trained and not student.requires_grad:
                raise ValueError(
                    "Reentrant checkpointing hides the gradients of inner layers: set use_reentrant=False."
                )
            student = self._bridged(index, student.float(), teacher := teacher.to(student.device))
            if mask is not None and student.dim() == 3 and student.shape[:2] == mask.flatten(0, -2).shape:
                student, teacher = (each[mask.flatten(0, -2) != 0] for each in (student, teacher))
            loss = loss + self.config.loss_weights[index] * distance(self.config.loss_types[index], student, teacher)
        return loss

    def place_bridges(self, device: torch.device) -> None:
        """After the first call, which shows the shapes."""
        if self.bridges:
            for parameter in self.bridges.to(device).parameters():
                from_first_rank_(parameter.data)
            self.optimizer = torch.optim.Adam(self.bridges.parameters())

    def update_bridges(self, learning_rate: float) -> None:
        if self.optimizer:
            gradients = [
                average_(parameter.grad) for parameter in self.bridges.parameters() if parameter.grad is not None
            ]
            if all(gradient.isfinite().all() for gradient in gradients):
                self.optimizer.param_groups[0]["lr"] = learning_rate
                self.optimizer.step()
            self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, torch.Tensor]:
        moments = self.optimizer.state_dict()["state"] if self.optimizer else {}
        flat = {f"adam/{index}/{key}": value for index, own in moments.items() for key, value in own.items()}
        return self.bridges.state_dict() | flat

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.bridges.load_state_dict({key: value for key, value in state.items() if not key.startswith("adam/")})
        if self.optimizer:
            moments: dict[int, dict[str, torch.Tensor]] = {}
            for _, index, key in (name.split("/") for name in state if name.startswith("adam/")):
                moments.setdefault(int(index), {})[key] = state[f"adam/{index}/{key}"]
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _bridged(self, index: int, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        if student.shape == teacher.shape:
            return student
        differing = [axis for axis, (a, b) in enumerate(zip(student.shape, teacher.shape, strict=False)) if a != b]
        if student.dim() != teacher.dim() or len(differing) > 1:
            raise ValueError(
                f"{self.student_taps.taps[index].name!r} gives {list(student.shape)}, and the teacher's layer "
                f"{list(teacher.shape)}: they may differ in one dimension only."
            )
        axis = differing[0]
        if str(index) not in self.bridges:
            self.bridges[str(index)] = nn.Linear(student.shape[axis], teacher.shape[axis], device=student.device)
        return self.bridges[str(index)](student.movedim(axis, -1)).movedim(-1, axis)


def _pick(output: Any, pick: Any) -> Any:
    if callable(pick):
        return pick(output)
    if pick is None or str(pick).lstrip("-").isdigit():
        parts = (
            [output] if isinstance(output, torch.Tensor) else output.values() if isinstance(output, dict) else output
        )
        return list(parts)[int(pick or 0)]
    return output[pick] if isinstance(output, dict) else None
