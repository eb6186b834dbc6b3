"""Compares speed, size and error across CPU engines.

python -m benchmarks.compare --model HuggingFaceTB/SmolLM2-135M-Instruct --text TEST.txt --calibration VALID.txt
"""

import json
import logging
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks.checkpoints import cache_folder, find_checkpoint, read_windows
from benchmarks.conversion.recipes import Job
from benchmarks.divergence import WINDOW_TOKENS, mean_divergences
from benchmarks.engines import ENGINES
from benchmarks.machine import cpu_name
from benchmarks.options import parse
from benchmarks.probe import hopeless, probe
from benchmarks.report import markdown
from benchmarks.results import Comparison, Result, Trial
from benchmarks.rounds import make_prompts, run_rounds
from benchmarks.worker import Worker

logger = logging.getLogger("benchmarks")

REFERENCE = "float32"


def prepare(name: str, job: Job, work_dir: Path) -> tuple[Path, Path]:
    """Return an engine's interpreter and its model's folder, making either if it is missing."""
    python = ENGINES[name].python(work_dir)
    return python, ENGINES[name].convert(job, python)


def start(name: str, job: Job, options: Namespace, stack: ExitStack) -> dict[str, tuple[Worker, Trial]]:
    """Load an engine once for each of its settings that could be the fastest."""
    engine = ENGINES[name]
    python, folder = prepare(name, job, options.work_dir)
    context = max(options.prompt_tokens + options.new_tokens, WINDOW_TOKENS)
    entrants = {}
    for setting, arguments in engine.settings.items():
        logger.info("Loading %s (%s)", name, setting)
        worker = Worker(python, engine.runner, engine.environment)
        stack.callback(worker.close)
        facts = worker.call("load", folder=str(folder), threads=options.threads, context=context, **arguments)
        entrants[setting] = worker, Trial(setting, **facts)
    if len(entrants) > 1:
        for setting in hopeless({setting: probe(worker) for setting, (worker, _) in entrants.items()}):
            logger.info("Dropping %s (%s): far slower than another setting", name, setting)
            entrants.pop(setting)[0].close()
    return entrants


def measure(job: Job, options: Namespace, windows: list[list[int]] | None) -> Comparison:
    vocabulary = AutoConfig.from_pretrained(job.source).get_text_config().vocab_size
    prompts = make_prompts(options.rounds + 1, options.prompt_tokens, vocabulary)
    with ExitStack() as stack:
        engines = {name: start(name, job, options, stack) for name in ENGINES if name in options.engines}
        entrants = [entrant for settings in engines.values() for entrant in settings.values()]
        bandwidth = run_rounds(entrants, prompts, options.new_tokens)
        results = {
            name: Result.best_of(ENGINES[name].title, [trial for _, trial in settings.values()])
            for name, settings in engines.items()
        }
        # Scoring comes last, so that its logits stay out of the peak memory.
        if windows:
            ((reference, _),) = (engines.get(REFERENCE) or start(REFERENCE, job, options, stack)).values()
            logger.info("Scoring")
            scored = {
                name: engines[name][result.decode_setting][0].logits
                for name, result in results.items()
                if name != REFERENCE
            }
            divergences = {REFERENCE: 0.0} | mean_divergences(reference.logits, scored, windows)
            for name, result in results.items():
                result.kl = divergences[name]
    versions = [f"{package} {version(package)}" for package in ("torch", "transformers")]
    return Comparison(
        model=options.model,
        method=options.method,
        cpu=cpu_name(),
        threads=options.threads,
        versions=list(dict.fromkeys(versions + [trial.version for _, trial in entrants])),
        prompt_tokens=options.prompt_tokens,
        new_tokens=options.new_tokens,
        rounds=options.rounds,
        bandwidth=bandwidth,
        results=results,
    )


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    torch.set_num_threads(options.threads)
    source = find_checkpoint(options.model)
    windows = read_windows(source, options.text) if options.text else None
    cache = cache_folder(options.work_dir, options.model, source)
    job = Job(source, cache, options.method, options.calibration)
    # A conversion needs more memory than anything else, so all are done before any engine is loaded.
    for name in options.engines:
        prepare(name, job, options.work_dir)
    if options.convert_only:
        return
    comparison = measure(job, options, windows)
    print(markdown(comparison))
    if options.json:
        options.json.write_text(json.dumps(asdict(comparison), indent=2) + "\n")


if __name__ == "__main__":
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    main()
