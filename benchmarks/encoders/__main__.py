"""Compares the speed and accuracy of an int8 text classifier across CPU engines. Needs Linux.

python -m benchmarks.encoders --data sst2-dev.tsv --calibration sst2-train.tsv
"""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.checkpoints import cache_folder, find_checkpoint
from benchmarks.encoders.cases import BATCH_SIZE, calibration_sentences, make_cases, read_labelled
from benchmarks.encoders.engines import AVX2_ONLY, ENGINES, Job
from benchmarks.encoders.table import markdown
from benchmarks.encoders.timing import Entrant, time_case
from benchmarks.machine import cpu_name
from benchmarks.options import add_common, at_least, existing_file
from benchmarks.worker import Worker

logger = logging.getLogger("benchmarks")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.encoders", description=__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="default: %(default)s")
    add("--data", type=existing_file, required=True, help="lines of a sentence, a tab and a label, to time and score")
    add("--calibration", type=existing_file, required=True, help="other such lines, to calibrate on")
    add("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES), help="default: all")
    add("--rounds", type=at_least(1), default=2, help="over the sentences; fixed shapes get more (default: 2)")
    add("--avx2", action="store_true", help="hold every engine to AVX2")
    add("--remake", action="store_true", help="quantize ours again")
    add_common(parser)
    return parser.parse_args(arguments)


def start(
    name: str, python: Path, folder: Path, options: argparse.Namespace, stack: ExitStack
) -> tuple[list[Entrant], list[str]]:
    """Load an engine once for each of its settings. Also return its packages' versions."""
    engine, entrants = ENGINES[name], []
    for setting, arguments in engine.settings.items():
        logger.info("Loading %s (%s)", name, setting)
        worker = Worker(python, engine.loader, AVX2_ONLY if options.avx2 else {}, "benchmarks.encoders.server")
        stack.callback(worker.close)
        versions = worker.call("load", folder=str(folder), threads=options.threads, **arguments)
        entrants.append(Entrant(name, setting, worker, arguments.get("static_shapes", False)))
    return entrants, versions


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    sentences, labels = read_labelled(options.data)
    calibration = calibration_sentences(options.calibration, sentences)
    source = find_checkpoint(options.model)
    job = Job(source, cache_folder(options.work_dir, options.model, source), calibration, options.remake)
    pythons = {name: engine.python(options.work_dir) for name, engine in ENGINES.items() if name in options.engines}
    folders = {name: ENGINES[name].convert(job, python) for name, python in pythons.items()}
    if options.convert_only:
        return
    cases = make_cases(sentences, AutoTokenizer.from_pretrained(source), options.rounds)
    with ExitStack() as stack:
        started = [start(name, pythons[name], folders[name], options, stack) for name in folders]
        entrants = [entrant for settings, _ in started for entrant in settings]
        for case in cases:
            time_case(case, entrants)
    masks = [row for batch in cases[-1].batches for row in batch["attention_mask"]]
    padding = 1 - sum(map(sum, masks)) / sum(map(len, masks))
    print(f"{options.model} on {cpu_name()}{', held to AVX2' if options.avx2 else ''}, {options.threads} threads.")
    print(", ".join(dict.fromkeys(version for _, versions in started for version in versions)) + ".")
    print(f"{len(sentences)} sentences in batches of {BATCH_SIZE}, of whose tokens {padding:.0%} are padding.\n")
    print(markdown(cases, entrants, labels))


if __name__ == "__main__":
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    main()
