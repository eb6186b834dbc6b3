"""`optimum-cli inc train`"""

import copy
import json
import math
import os
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from ..atomic import PREFIX, check_room, locked, replacing_file
from ..checkpoint.manifest import FACTS_FILE
from ..configuration.distillation import DistillationConfig
from ..configuration.post_training import PostTrainingQuantConfig
from ..configuration.workflow import Workflow
from ..loading.load import load_model
from ..training.trainer import INCTrainer
from ..training.workflow.comparison import compare
from ..training.workflow.models import Models
from ..training.workflow.task import Task
from .models import source_of

PREDICTIONS_FILE = "predictions.txt"


def run(args: Namespace) -> None:
    workflow = Workflow.read(args.recipe, args.settings)
    workflow.model_revision = source_of(args, workflow.model_name_or_path).revision or workflow.model_revision
    is_writer = not workflow.int8 and os.environ.get("RANK", "0") == "0"
    with locked(workflow.output_dir) if is_writer else nullcontext():
        _run(workflow, args.trust_remote_code)


def _run(workflow: Workflow, trust_remote_code: bool) -> None:
    output = _check_output(workflow)
    arguments = _arguments(workflow, output)
    models = Models(workflow, trust_remote_code)
    task = Task(workflow, models, arguments.per_device_eval_batch_size, arguments.seed)
    if not arguments.process_index:
        for split, examples in task.splits.items():
            print(f"{split.capitalize()}: {examples}", flush=True)
    set_seed(arguments.seed)
    before, teacher = models.student(task.labels), models.teacher()
    if not workflow.int8:
        _compress(workflow, arguments, task, copy.deepcopy(before), teacher)
    if arguments.process_index:
        return

    after = load_model(output, AutoModelForSequenceClassification, trust_remote_code=trust_remote_code)
    if workflow.do_predict:
        with replacing_file(output / PREDICTIONS_FILE) as staged:
            staged.write_text("".join(f"{line}\n" for line in task.predictions(after)), encoding="utf-8")
    if report := getattr(after, "quantization_report", None):
        print(report)
    if pruning := (output / FACTS_FILE).exists() and json.loads((output / FACTS_FILE).read_bytes()).get("pruning"):
        print(f"Zeros: {pruning['sparsity']:.1f}% of all weights, embeddings included.")
    if not models.is_trained:
        print(f"{models.name} had no trained head, so its score before is that of chance.")
    print(f"The model is in {workflow.output_dir}.")
    teachers = {} if teacher is None else {"Teacher": teacher.cpu()}
    print(comparison := compare(teachers | {"Before": before, "After": after}, task), flush=True)
    if workflow.given.keys() & {"perf_tol", "is_relative", "tolerance_mode"}:
        baseline = comparison.scores["Before" if models.is_trained or teacher is None else "Teacher"]
        _check_tolerance(workflow, task, comparison.scores["After"], baseline)


def _check_output(workflow: Workflow) -> Path:
    output, name = Path(workflow.output_dir).expanduser().resolve(), workflow.output_dir
    if workflow.int8:
        if not (output / "config.json").exists():
            raise FileNotFoundError(
                f"int8: true measures the model in {name}, but there is none: run without it first."
            )
        return output
    sources = (workflow.model_name_or_path, workflow.teacher_model_name_or_path)
    if any(source and Path(source).expanduser().resolve() == output for source in sources):
        raise ValueError(f"output_dir: {name} is the model or its teacher, which would be lost: give another folder.")
    if output.is_file():
        raise NotADirectoryError(f"output_dir: {name} is a file: give a folder.")
    if workflow.resume_from_checkpoint is True and not (output.exists() and get_last_checkpoint(output)):
        raise FileNotFoundError(f"resume_from_checkpoint: there is no checkpoint in {name}.")
    is_used = any(not path.name.startswith(PREFIX) for path in output.glob("*"))
    if is_used and not (workflow.overwrite_output_dir or workflow.resume_from_checkpoint):
        raise FileExistsError(f"{name} is not empty: set overwrite_output_dir or resume_from_checkpoint to true.")
    check_room(f"output_dir: {name}", output)
    return output


def _arguments(workflow: Workflow, output: Path) -> Any:
    defaults = {"dataloader_pin_memory": torch.cuda.is_available()}
    return TrainingArguments(str(output), **defaults | workflow.arguments)


def _compress(workflow: Workflow, arguments: Any, task: Task, student: Any, teacher: Any) -> None:
    if "metric_for_best_model" not in workflow.arguments and arguments.load_best_model_at_end:
        arguments.metric_for_best_model = task.metric
        arguments.greater_is_better = workflow.arguments.get("greater_is_better", task.higher_is_better)
    quantization = workflow.quantization_config(task.higher_is_better)
    comes_after = isinstance(quantization, PostTrainingQuantConfig)
    loss = workflow.distillation_loss(task.labels.is_regression)
    trainer = INCTrainer(
        student,
        arguments,
        task.collate,
        task.train or None,
        task.validation or None,
        task.tokenizer,
        compute_metrics=task.compute_metrics,
        quantization_config=None if comes_after else quantization,
        pruning_config=workflow.pruning_config(_total_steps(arguments, len(task.train))),
        distillation_config=None if teacher is None else DistillationConfig(teacher, loss),
    )
    if workflow.do_train:
        trainer.train(workflow.resume_from_checkpoint or None)
    if comes_after:
        trainer.quantize(quantization, eval_func=task.score if task.validation else None)
    trainer.save_model()


def _total_steps(arguments: Any, examples: int) -> int:
    in_a_step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    by_epochs = math.ceil(arguments.num_train_epochs * math.ceil(examples / in_a_step))
    return arguments.max_steps if arguments.max_steps > 0 else by_epochs


def _check_tolerance(workflow: Workflow, task: Task, score: float, baseline: float) -> None:
    criterion = workflow.criterion(task.higher_is_better)
    if not criterion.passes(score, baseline):
        raise ValueError(
            f"The model is saved, but its {task.metric} is {score:.4f}, and perf_tol: {workflow.perf_tol} "
            f"allows no worse than {criterion.bound(baseline):.4f}."
        )
