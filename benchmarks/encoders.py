"""A text classifier in each engine."""

import itertools
import json
import random
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer, DataCollatorWithPadding

from benchmarks.harness.cache import cached, digest, find_checkpoint
from benchmarks.harness.engines import ONLY_SETTING, Engine, Entrant, fastest, started, versions
from benchmarks.harness.options import Parser, existing_file
from benchmarks.harness.report import Row, machine, print_table, progress
from benchmarks.harness.turns import take_turns
from benchmarks.harness.venvs import convert_in, python_of
from benchmarks.harness.worker import Worker
from benchmarks.runners.pretrained import Model
from benchmarks.training.sentences import TEACHER, read_labelled
from optimum.intel.neural_compressor import INCQuantizer, PostTrainingQuantConfig

HEAD, STATIC_SHAPES = "ForSequenceClassification", "static shapes"
BATCH_SIZE, CALIBRATION_SAMPLES = 32, 100
AVX2_ONLY = dict.fromkeys(("OPTIMUM_INC_ISA", "ATEN_CPU_CAPABILITY"), "avx2")
AVX2_ONLY |= dict.fromkeys(("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA"), "AVX2")


def _float32(source: Path, kept: Path, calibration: list[str], options: Namespace) -> Engine:
    return Engine("Transformers, float32", "pretrained.Model", source)


def _openvino(source: Path, kept: Path, calibration: list[str], options: Namespace) -> Engine:
    def write(folder: Path) -> None:
        (sentences := folder / "calibration.json").write_text(json.dumps(calibration))
        convert_in(python_of("openvino", options.work_dir), "openvino_int8", source, sentences, folder)

    folder = cached(kept / f"openvino-int8-{digest(json.dumps(calibration))}", write)
    settings = {"dynamic shapes": {"static_shapes": False}, STATIC_SHAPES: {"static_shapes": True}}
    return Engine("OpenVINO, static int8", "openvino_int8.Classifier", folder, "openvino", settings=settings)


def _ours(approach: str, source: Path, kept: Path, calibration: list[str], options: Namespace) -> Engine:
    def write(folder: Path) -> None:
        tokenizer, data = AutoTokenizer.from_pretrained(source), {}
        if approach == "static":
            data["calibration_dataset"] = Dataset.from_dict(dict(tokenizer(calibration, truncation=True)))
            data["data_collator"] = DataCollatorWithPadding(tokenizer)
        quantizer = INCQuantizer.from_pretrained(Model.load(source, HEAD))
        quantizer.quantize(PostTrainingQuantConfig(approach=approach), folder, **data)

    folder = cached(kept / f"ours-{approach}-{digest(json.dumps(calibration))}", write, options.remake)
    return Engine(f"optimum-inc, {approach} int8", "ours.Model", folder)


ENGINES: dict[str, Any] = {"float32": _float32, "openvino": _openvino}
ENGINES |= {f"ours-{approach}": partial(_ours, approach) for approach in ("dynamic", "static")}


@dataclass(frozen=True)
class Case:
    title: str
    batches: list[dict[str, list[list[int]]]]
    calls: int  # In one turn, whose median counts.
    rounds: int


def calibration_sentences(path: Path, scored: list[str]) -> list[str]:
    if not (others := sorted(set(read_labelled(path)[0]) - set(scored))):
        raise ValueError(f"Every sentence of {path} is also scored: calibrate on others.")
    return random.Random(0).sample(others, min(len(others), CALIBRATION_SAMPLES))


def make_cases(sentences: list[str], tokenizer: Any, rounds: int) -> list[Case]:
    """The fixed shapes are real text with no padding, which an engine might skip. They get more calls and rounds."""

    def full(rows: int, tokens: int) -> list[Any]:
        words = itertools.cycle(" ".join(sentences).split())
        texts = [" ".join(itertools.islice(words, tokens)) for _ in range(rows)]
        return [dict(tokenizer(texts, truncation=True, max_length=tokens))]

    chunks = (sentences[first : first + BATCH_SIZE] for first in range(0, len(sentences), BATCH_SIZE))
    return [
        Case("1 x 32", full(1, 32), calls=15, rounds=4 * rounds),
        Case("8 x 128", full(8, 128), calls=3, rounds=3 * rounds),
        Case("Sentences", [dict(tokenizer(chunk, padding=True, truncation=True)) for chunk in chunks], 1, rounds),
    ]


def measure(cases: list[Case], workers: dict[Entrant, Worker], labels: list[int]) -> dict[str, Row]:
    """A case takes the sum of each batch's best turn. `labels` belong to the last."""
    rows: dict[str, Row] = {name: {} for name, _ in workers}
    for case in cases:
        progress(f"Timing {case.title}")
        # Static shapes would hold a compiled model for every length of batch.
        entrants = [each for each in workers if len(case.batches) == 1 or each[1] != STATIC_SHAPES]
        found = [
            take_turns(
                {each: partial(workers[each].call, "classify", batch, case.calls) for each in entrants}, case.rounds
            )
            for batch in case.batches
        ]
        seconds = {each: sum(min(batch[each])[0] for batch in found) for each in entrants}
        for name, each in (best := fastest(seconds)).items():
            rows[name][f"{case.title}, ms"] = f"{seconds[each] * 1000:,.1f}" + f" ({each[1]})" * (
                each[1] != ONLY_SETTING
            )
            for rival in ("float32", "openvino"):
                if rival in best and name not in (rival, "float32"):
                    rows[name][f"{case.title}, against {rival}"] = f"{seconds[best[rival]] / seconds[each]:.2f} x"
    for name, each in best.items():
        given = [label for batch in found for label in batch[each][0][1]]
        rows[name]["Accuracy"] = f"{sum(a == b for a, b in zip(given, labels, strict=True)) / len(labels):.2%}"
    return rows


def main(arguments: list[str] | None = None) -> None:
    add = (parser := Parser("encoders", rounds=2, converts=True)).add_argument
    add("--model", default=TEACHER, help="a name on the Hub, or a folder")
    add("--data", type=existing_file, required=True, help="lines of a sentence, a tab and a label, to time and score")
    add("--calibration", type=existing_file, required=True, help="other such lines, to calibrate on")
    add("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES), help="which to compare")
    add("--avx2", action="store_true", help="hold every engine to AVX2")
    options = parser.parse(arguments)
    sentences, labels = read_labelled(options.data)
    calibration = calibration_sentences(options.calibration, sentences)
    source, kept = find_checkpoint(options.model, options.work_dir)
    engines = {
        name: replace(make(source, kept, calibration, options), environment=AVX2_ONLY if options.avx2 else {})
        for name, make in ENGINES.items()
        if name in options.engines
    }
    if options.convert_only:
        return
    cases = make_cases(sentences, AutoTokenizer.from_pretrained(source), options.rounds)
    with started(engines, options, head=HEAD) as workers:
        rows = measure(cases, workers, labels)
        print(f"{options.model} on {machine()}{', held to AVX2' * options.avx2}.\n{versions(workers)}.")
    masks = [row for batch in cases[-1].batches for row in batch["attention_mask"]]
    padding = 1 - sum(map(sum, masks)) / sum(map(len, masks))
    print(f"{len(sentences)} sentences in batches of {BATCH_SIZE}, of whose tokens {padding:.0%} are padding.")
    print_table({"Engine": engines[name].title} | row for name, row in rows.items())


if __name__ == "__main__":
    main()
