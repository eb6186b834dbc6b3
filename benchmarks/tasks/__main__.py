"""Times and scores each model. `fetch_samples.sh` gathers photographs and speech."""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.harness.cache import cached, digest, find_checkpoint
from benchmarks.harness.options import Parser
from benchmarks.harness.report import Row, machine, print_table
from benchmarks.harness.turns import best_seconds, seconds_of
from benchmarks.runners import ours, pretrained
from benchmarks.tasks.inputs import split
from benchmarks.tasks.kinds import Batch, Kind
from benchmarks.tasks.models import SOURCES, TASKS, Task, write_int8

FLOAT, APPROACHES = "float32", ("dynamic", "static")
TIMED_BATCHES = 3


@torch.inference_mode()
def speed(kind: Kind, models: dict[str, Any], batches: list[Batch], rounds: int) -> dict[str, Row]:
    """The mean over the first batches of each one's best round."""
    best = [
        best_seconds({name: partial(seconds_of, kind.timed, model, batch) for name, model in models.items()}, rounds)
        for batch in batches[:TIMED_BATCHES]
    ]
    seconds = {name: sum(batch[name] for batch in best) / len(best) for name in models}
    return {
        name: {"A batch, ms": f"{value * 1000:,.1f}", "Against float32": f"{seconds[FLOAT] / value:.2f} x"}
        for name, value in seconds.items()
    }


@torch.inference_mode()
def agreement(kind: Kind, models: dict[str, Any], batches: list[Batch]) -> dict[str, Row]:
    expected = [kind.answer(models[FLOAT], batch) for batch in batches]
    cells = {}
    for name in models.keys() - {FLOAT}:
        values = defaultdict(list)
        for batch, answer in zip(batches, expected, strict=True):
            for measure, value in kind.compare(models[name], batch, answer).items():
                values[measure].append(value)
        texts = [_summary(measure, torch.cat(parts)) for measure, parts in values.items()]
        cells[name] = {"Agreement with float32": "; ".join(texts)}
    return cells


def _summary(measure: str, values: torch.Tensor) -> str:
    if values.dtype == torch.bool:
        return f"{measure} {values.float().mean():.1%} of {len(values):,}"
    return f"{measure} {values.mean():.4f} over {len(values):,}"


def measure(task: Task, scored: list[Any], calibration: list[Any], options: argparse.Namespace) -> list[Row]:
    source, kept = find_checkpoint(task.model, options.work_dir)
    kind, models = task.kind(source), {FLOAT: pretrained.Model.load(source, task.head)}
    scored, calibration = kind.complete(scored, options.work_dir), kind.complete(calibration, options.work_dir)
    sizes = {FLOAT: models[FLOAT].get_memory_footprint(return_buffers=False)}
    for approach in APPROACHES:
        write = partial(write_int8, models[FLOAT], approach, kind, calibration)
        folder = cached(kept / f"ours-{approach}-{digest(repr(calibration))}", write, options.remake)
        models[approach], sizes[approach] = ours.Model.load(folder, task.head), ours.stored_bytes(folder)
    if options.convert_only:
        return []
    batches = [kind.encode(scored[first : first + task.batch_size]) for first in range(0, len(scored), task.batch_size)]
    speeds, agreements = speed(kind, models, batches, options.rounds), agreement(kind, models, batches)
    return [
        {"Model": Path(task.model).name, "Type": name, "Tensors, MB": f"{size / 1e6:,.1f}"}
        | speeds[name]
        | agreements.get(name, {})
        for name, size in sizes.items()
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("tasks", rounds=3, converts=True)
    for flag, (_, description) in SOURCES.items():
        parser.add_argument(f"--{flag}", type=Path, help=description)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), help="without it, all whose inputs are given")
    options, items = parser.parse(arguments), {}
    for name in options.tasks or [name for name, task in TASKS.items() if getattr(options, task.source)]:
        task = TASKS[name]
        if (path := getattr(options, task.source)) is None:
            parser.error(f"{name} needs --{task.source}")
        try:
            items[task] = split(SOURCES[task.source][0](path.resolve()), task.scored, task.calibration)
        except (OSError, ValueError) as error:
            parser.error(f"--{task.source} {path}: {error}")
    if not items:
        parser.error(f"give inputs with {', '.join(f'--{flag}' for flag in SOURCES)}")
    if rows := [row for task, inputs in items.items() for row in measure(task, *inputs, options)]:
        print(f"{machine()}.")
        print_table(rows)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # Whisper warns of its own settings at every call.
    main()
