"""A recipe's data, ready for a model, and how a model does on it."""

from typing import Any

import torch
from transformers import DataCollatorWithPadding

from ...configuration.workflow import Workflow
from ...data.tokenizer import well_formed
from ...notices import say_once
from ..technique import Inputs
from .examples import Examples, read_examples
from .labels import find_labels
from .metrics import LOWER_IS_BETTER, all_metrics, choose_metric
from .models import Models

Rows = list[dict[str, Any]]


class Task:
    def __init__(self, workflow: Workflow, models: Models, batch_size: int, seed: int) -> None:
        self.workflow, self.tokenizer, self.batch_size = workflow, models.tokenizer, batch_size
        self.collate = DataCollatorWithPadding(self.tokenizer)
        context = getattr(models.config, "max_position_embeddings", None) or 0
        longest = min(self.tokenizer.model_max_length, context if context > 0 else workflow.max_seq_length)
        if workflow.max_seq_length > longest and "max_seq_length" in workflow.given:
            raise ValueError(f"max_seq_length: {workflow.max_seq_length} is more than the model's {longest} tokens.")
        self.length = min(workflow.max_seq_length, longest)

        wanted = {"train": workflow.needs_training_data, "validation": workflow.do_eval, "test": workflow.do_predict}
        self.splits = splits = _read_splits(workflow, [split for split, is_wanted in wanted.items() if is_wanted])
        if len({len(examples.texts) for examples in splits.values()}) > 1:
            raise ValueError("Some of the data has pairs of texts, and some single ones: give text_columns.")
        labelled = splits.get("train") or splits.get("validation")
        self.labels = find_labels(labelled, workflow.labels, models.head, scores=workflow.task_name == "stsb")
        self.metric = choose_metric(workflow.metric_name, workflow.task_name, self.labels.is_regression)
        self.higher_is_better = self.metric not in LOWER_IS_BETTER
        self.train = self._rows(splits.get("train"))
        if workflow.max_train_samples:  # A file is often sorted by its labels.
            order = torch.randperm(len(self.train), generator=torch.Generator().manual_seed(seed))
            self.train = [self.train[index] for index in order[: workflow.max_train_samples]]
        self.validation = self._rows(splits.get("validation"))[: workflow.max_eval_samples]
        self.test = self._rows(splits.get("test"))[: workflow.max_predict_samples]

    def batches(self, rows: Rows, size: int) -> list[Inputs]:
        """Without labels."""
        rows = [{name: value for name, value in row.items() if name != "labels"} for row in rows]
        return [dict(self.collate(rows[first : first + size])) for first in range(0, len(rows), size)]

    @torch.no_grad()
    def logits(self, model: Any, rows: Rows) -> torch.Tensor:
        return torch.cat([model.eval()(**batch).logits for batch in self.batches(rows, self.batch_size)])

    def score(self, model: Any) -> float:
        labels = torch.tensor([row["labels"] for row in self.validation])
        return all_metrics(self.logits(model, self.validation), labels)[self.metric]

    def compute_metrics(self, predictions: Any) -> dict[str, float]:
        """For the trainer, which has a loss of its own."""
        logits = predictions.predictions[0] if isinstance(predictions.predictions, tuple) else predictions.predictions
        metrics = all_metrics(torch.as_tensor(logits), torch.as_tensor(predictions.label_ids))
        return {name: value for name, value in metrics.items() if name != "loss"}

    def predictions(self, model: Any) -> list[str]:
        logits = self.logits(model, self.test)
        if self.labels.is_regression:
            return [f"{value:.4f}" for value in logits.flatten().tolist()]
        return [self.labels.names[index] for index in logits.argmax(1).tolist()]

    def _rows(self, examples: Examples | None) -> Rows:
        if examples is None:
            return []
        texts = [[well_formed(text) for text in column] for column in examples.texts]
        longer = self.tokenizer(*texts, truncation=True, max_length=self.length + 1)["input_ids"]
        if cut := sum(len(ids) > self.length for ids in longer):
            say_once(f"{cut:,} of the {len(longer):,} examples of {examples.source} are cut to {self.length} tokens.")
        padding = "max_length" if self.workflow.pad_to_max_length else False
        columns = dict(self.tokenizer(*texts, truncation=True, max_length=self.length, padding=padding))
        columns |= {"labels": self.labels.encode(examples)} if examples.labels else {}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _read_splits(workflow: Workflow, names: list[str]) -> dict[str, Examples]:
    """The columns of the first one with a header are looked for in the others."""
    splits: dict[str, Examples] = {}
    for name in names:
        named = (each.columns for each in splits.values() if each.columns and each.columns.has_header)
        splits[name] = read_examples(workflow, name, next(named, None))
    return splits
