"""The metrics of GLUE. Each takes logits [examples, outputs] and labels [examples]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Metric = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
LOWER_IS_BETTER = ("loss", "mse")
TASK_METRICS = {"cola": "matthews_correlation", "stsb": "pearson"}


def _confusion(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """[label, prediction]"""
    classes = logits.shape[1]
    return (labels * classes + logits.argmax(1)).bincount(minlength=classes**2).view(classes, classes).double()


def _f1(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Of the second class if there are two, else the mean over those that occur."""
    counts = _confusion(logits, labels)
    each = 2 * counts.diag() / (counts.sum(0) + counts.sum(1))
    return each[1].nan_to_num() if len(each) == 2 else each.nanmean()


def _matthews(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    counts = _confusion(logits, labels)
    total, predicted, true = counts.sum(), counts.sum(0), counts.sum(1)
    spread = ((total**2 - predicted @ predicted) * (total**2 - true @ true)).sqrt()
    return ((counts.trace() * total - predicted @ true) / spread).nan_to_num()


def _pearson(values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.stack([values.flatten().double(), labels.double()]).corrcoef()[0, 1].nan_to_num()


def _ranks(values: torch.Tensor) -> torch.Tensor:
    """Equal values share the mean of theirs."""
    _, positions, counts = values.flatten().unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - counts / 2)[positions]


def _squared_error(values: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(values.flatten(), labels.to(values.dtype))


# The first of each is the default.
CLASSIFICATION: dict[str, Metric] = {
    "accuracy": lambda logits, labels: logits.argmax(1).eq(labels).double().mean(),
    "f1": _f1,
    "matthews_correlation": _matthews,
    "loss": F.cross_entropy,
}
REGRESSION: dict[str, Metric] = {
    "pearson": _pearson,
    "spearmanr": lambda values, labels: _pearson(_ranks(values), _ranks(labels)),
    "mse": _squared_error,
    "loss": _squared_error,
}


def choose_metric(metric_name: str | None, task_name: str | None, is_regression: bool) -> str:
    metrics = REGRESSION if is_regression else CLASSIFICATION
    name = (metric_name or TASK_METRICS.get(task_name or "") or next(iter(metrics))).removeprefix("eval_")
    if name not in metrics:
        choices = ", ".join(f"eval_{each}" for each in metrics)
        raise ValueError(f"metric_name: eval_{name} is not a metric of these labels: use one of {choices}.")
    return name


def all_metrics(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    metrics = REGRESSION if logits.shape[1] == 1 else CLASSIFICATION
    return {name: float(metric(logits.float(), labels)) for name, metric in metrics.items()}
