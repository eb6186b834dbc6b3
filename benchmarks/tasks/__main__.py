"""Measures the size, speed and agreement with float32 of dynamic and static int8, for each kind of model.

benchmarks/tasks/fetch_samples.sh samples
python -m benchmarks.tasks --sentences A.txt --passages B.txt --images samples/images --speech samples/speech
"""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.checkpoints import cache_folder, find_checkpoint
from benchmarks.conversion.cache import cached, digest
from benchmarks.machine import cpu_name
from benchmarks.options import add_common, at_least
from benchmarks.report import table
from benchmarks.runners.ours import stored_bytes
from benchmarks.tasks.inputs import split
from benchmarks.tasks.measures import FLOAT, agreement, speed
from benchmarks.tasks.models import SOURCES, TASKS, Task, write_int8

logger = logging.getLogger("benchmarks")

APPROACHES = ["dynamic", "static"]
MEASURES = ["speed", "agreement"]


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    add = parser.add_argument
    for flag, (_, description) in SOURCES.items():
        add(f"--{flag}", type=Path, help=description)
    add("--tasks", nargs="+", choices=list(TASKS), help="default: all whose inputs are given")
    add("--approaches", nargs="+", choices=APPROACHES, default=APPROACHES, help="default: both")
    add("--measure", nargs="+", choices=MEASURES, default=MEASURES, help="default: both")
    add("--rounds", type=at_least(1), default=3, help="default: %(default)s")
    add("--remake", action="store_true", help="quantize again")
    add_common(parser)
    options = parser.parse_args(arguments)
    options.tasks = options.tasks or [name for name, task in TASKS.items() if getattr(options, task.source)]
    if not options.tasks:
        parser.error(f"give inputs with {', '.join(f'--{flag}' for flag in SOURCES)}")
    options.items = {}
    for name in options.tasks:
        task = TASKS[name]
        if (path := getattr(options, task.source)) is None:
            parser.error(f"{name} needs --{task.source}")
        try:
            options.items[name] = split(SOURCES[task.source][0](path.resolve()), task.scored, task.calibration)
        except (OSError, ValueError) as error:
            parser.error(f"--{task.source} {path}: {error}")
    return options


def measure(task: Task, scored: list[Any], calibration: list[Any], options: argparse.Namespace) -> list[dict[str, str]]:
    source = find_checkpoint(task.model)
    kind, models = task.kind(source), {FLOAT: task.load_float(source)}
    scored, calibration = kind.complete(scored, options.work_dir), kind.complete(calibration, options.work_dir)
    cache = cache_folder(options.work_dir, task.model, source)
    folders = {
        approach: cached(
            cache / f"ours-{approach}-{digest(repr(calibration).encode())}",
            partial(write_int8, models[FLOAT], approach, kind, calibration),
            options.remake,
        )
        for approach in options.approaches
    }
    if options.convert_only:
        return []
    sizes = {FLOAT: models[FLOAT].get_memory_footprint(return_buffers=False)}
    for approach, folder in folders.items():
        models[approach], sizes[approach] = task.load_int8(folder), stored_bytes(folder)
    batches = [kind.encode(scored[first : first + task.batch_size]) for first in range(0, len(scored), task.batch_size)]
    parts = [{name: {"Tensors, MB": f"{size / 1e6:,.1f}"} for name, size in sizes.items()}]
    if "speed" in options.measure:
        parts.append(speed(kind, models, batches, options.rounds))
    if "agreement" in options.measure:
        parts.append(agreement(kind, models, batches))
    rows = {name: {"Model": task.model.rpartition("/")[2], "Type": name} for name in models}
    for part in parts:
        for name, cells in part.items():
            rows[name] |= cells
    return list(rows.values())


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    torch.set_num_threads(options.threads)
    rows = []
    for name, (scored, calibration) in options.items.items():
        logger.info("%s: %d inputs to score, and %d others to calibrate on", name, len(scored), len(calibration))
        rows += measure(TASKS[name], scored, calibration, options)
    if rows:
        print(f"{cpu_name()}, {options.threads} threads.\n\n{table(rows)}")


if __name__ == "__main__":
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # Whisper warns of its own settings at every call.
    main()
