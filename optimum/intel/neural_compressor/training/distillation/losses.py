"""Distances between a student's values and a teacher's, whose last dimension is classes or features."""

from collections.abc import Callable

import torch
import torch.nn.functional as F


def _kl(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """A mean over all elements, not over rows, as Neural Compressor's was."""
    return F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="sum") / student.numel()


LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "CE": lambda student, teacher: -(teacher.softmax(-1) * student.log_softmax(-1)).sum(-1).mean(),
    "KL": _kl,
    "MSE": F.mse_loss,
    "L1": F.l1_loss,
}


def distance(kind: str, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Zero for a batch in which nothing counts."""
    return LOSSES[kind](student.float(), teacher.float()) if student.numel() else student.sum()
