"""What the scripts on sentence classification share: the data, the score, and training in pieces."""

import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from benchmarks.harness.options import Parser, existing_file
from benchmarks.harness.report import Row

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
Rows = list[dict[str, Any]]


def make_parser(name: str, scores: bool = True) -> Parser:
    parser = Parser(name)
    parser.add_argument("--train", type=existing_file, required=True, help="lines of a sentence, a tab and a label")
    if scores:
        parser.add_argument("--score", type=existing_file, nargs="+", required=True, help="files like it, to score on")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--teacher", default=TEACHER, help="a float classifier")
    return parser


def read_labelled(path: Path) -> tuple[list[str], list[int]]:
    lines = [line.rpartition("\t") for line in path.read_text("utf-8").splitlines() or [""]]
    for number, (sentence, _, label) in enumerate(lines, start=1):
        if not (sentence and label.isdecimal()):
            raise ValueError(f"Line {number} of {path} is not a sentence, a tab and a label's number.")
    return [sentence for sentence, _, _ in lines], [int(label) for _, _, label in lines]


def read_rows(path: Path, tokenizer: Any) -> Rows:
    """By length, so that batches for scoring need little padding."""
    lines = zip(*read_labelled(path), strict=True)
    rows = [{"input_ids": tokenizer(text, truncation=True)["input_ids"], "labels": label} for text, label in lines]
    return sorted(rows, key=lambda row: len(row["input_ids"]))


def training_arguments(output: Path, **options: Any) -> Any:
    usual = {"train_sampling_strategy": "group_by_length", "save_strategy": "no"}
    return TrainingArguments(str(output), **usual | options, use_cpu=True, disable_tqdm=True, save_total_limit=1)


@torch.no_grad()
def logits_on(model: Any, rows: Rows, tokenizer: Any) -> torch.Tensor:
    ids = [row["input_ids"] for row in rows]
    batches = (tokenizer.pad({"input_ids": ids[i : i + 32]}, return_tensors="pt") for i in range(0, len(ids), 32))
    return torch.cat([model.eval()(**batch).logits for batch in batches])


def accuracies(model: Any, files: list[Path], tokenizer: Any) -> Row:
    cells = {}
    for file in files:
        rows = read_rows(file, tokenizer)
        labels = torch.tensor([row["labels"] for row in rows])
        cells[file.name] = f"{logits_on(model, rows, tokenizer).argmax(1).eq(labels).float().mean():.1%}"
    return cells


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
