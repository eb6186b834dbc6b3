"""What the scripts on sentence classification share: the data, the score, and training in pieces."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
Rows = list[dict[str, Any]]


def make_parser(description: str | None, scores: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train", type=Path, required=True, help="lines of sentence, tab, label")
    if scores:
        parser.add_argument("--score", type=Path, nargs="+", required=True, help="files like it, to score on")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--teacher", default=TEACHER)
    return parser


def read_rows(path: Path, tokenizer: Any) -> Rows:
    """By length, so that batches for scoring need little padding."""
    lines = (line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines())
    rows = [{"input_ids": tokenizer(text, truncation=True)["input_ids"], "labels": int(label)} for text, label in lines]
    return sorted(rows, key=lambda row: len(row["input_ids"]))


def arguments(output: Path, **options: Any) -> Any:
    usual = {"train_sampling_strategy": "group_by_length", "save_strategy": "no"}
    return TrainingArguments(str(output), **usual | options, use_cpu=True, disable_tqdm=True, save_total_limit=1)


@torch.no_grad()
def logits_on(model: Any, rows: Rows, tokenizer: Any) -> torch.Tensor:
    ids = [row["input_ids"] for row in rows]
    batches = (tokenizer.pad({"input_ids": ids[i : i + 32]}, return_tensors="pt") for i in range(0, len(ids), 32))
    return torch.cat([model.eval()(**batch).logits for batch in batches])


def accuracy(model: Any, rows: Rows, tokenizer: Any) -> float:
    """In percent."""
    labels = torch.tensor([row["labels"] for row in rows])
    return 100 * float(logits_on(model, rows, tokenizer).argmax(1).eq(labels).float().mean())


class StopAfter(TrainerCallback):
    def __init__(self, minutes: float) -> None:
        self.deadline = time.monotonic() + 60 * minutes

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if time.monotonic() > self.deadline or state.global_step == state.max_steps:
            control.should_save = control.should_training_stop = True


def train_a_piece(trainer: Any, minutes: float) -> bool:
    """Goes on from the last checkpoint. Returns whether training is complete."""
    trainer.add_callback(StopAfter(minutes))
    trainer.train(get_last_checkpoint(trainer.args.output_dir))
    return trainer.state.global_step >= trainer.state.max_steps
