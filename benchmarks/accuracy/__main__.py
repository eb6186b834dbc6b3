"""Compares size, error and time across quantizers. What has been run or scored once is read from the work folder.

python -m benchmarks.accuracy --model HuggingFaceTB/SmolLM2-135M-Instruct --text TEST.txt --calibration VALID.txt \\
    --entries "--method gptq --bits 4 --group-size 64" "auto-round 4" "llama.cpp Q4_K_M"
"""

import logging
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from benchmarks.accuracy.entry import Entry, Job, Record
from benchmarks.accuracy.options import parse, parse_entry
from benchmarks.accuracy.scoring import Score, Text
from benchmarks.accuracy.table import markdown
from benchmarks.checkpoints import cache_folder, find_checkpoint
from benchmarks.conversion.cache import cached, digest

logger = logging.getLogger("benchmarks")


def entries_folder(job: Job) -> Path:
    return job.cache / f"entries-{job.calibration_key}"


def folder_of(entry: Entry, job: Job) -> Path:
    words = "-".join(re.findall(r"[\w.]+", str(entry)))[:100]
    return entries_folder(job) / f"{words}-{digest(str(entry).encode())}"


def earlier_entries(job: Job) -> list[Entry]:
    records = [Record.read(folder) for folder in entries_folder(job).glob("[!.]*")]  # A dot marks an unfinished one.
    return [parse_entry(record.entry) for record in sorted(records, key=lambda record: record.tensor_bytes)]


def measure(entry: Entry, job: Job, texts: list[Text], redo: bool) -> tuple[Record, list[Score]]:
    folder = folder_of(entry, job)
    if redo and folder.exists():
        shutil.rmtree(folder)
    cached(folder, lambda partial: entry.quantize(job, partial).save(partial))
    load = cache(lambda: entry.load(job, folder))
    return Record.read(folder), [text.score(folder, load) for text in texts]


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    source = find_checkpoint(options.model)
    folder = cache_folder(options.work_dir, options.model, source)
    job = Job(source, folder, options.work_dir, options.calibration, options.windows, options.llama_quantize)
    texts = [Text(job, path) for path in options.text]
    entries = options.entries or earlier_entries(job)
    for entry in entries:
        if options.redo or not folder_of(entry, job).exists():
            entry.check(job)
    float_scores = [text.score_float() for text in texts]  # First, so that two models are never in memory at once.
    rows = [measure(entry, job, texts, options.redo) for entry in entries]
    print(f"{options.model}, calibrated on {job.windows} windows of {job.calibration.name}.\n")
    print(markdown([text.name for text in texts], float_scores[0], rows))


if __name__ == "__main__":
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
