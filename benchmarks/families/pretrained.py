"""Real models of speech, text and images, against themselves in float32 and in a peer."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.families import figure
from benchmarks.families.random_model import four_bits
from benchmarks.harness.cache import cached, find_checkpoint
from benchmarks.harness.engines import Engine, started
from benchmarks.harness.report import Row
from benchmarks.harness.turns import best_seconds
from benchmarks.harness.venvs import python_of, run
from benchmarks.runners.base import DECODE, FIRST_TOKEN, WHOLE, Seconds
from benchmarks.runners.ours import Model
from optimum.intel import neural_compressor as inc

FLOAT, OURS, OPENVINO = "float32", "ours", "OpenVINO GenAI"
EVERY_LAYER = {"Linear": {"weight": {"dtype": "int8"}}}
QUANTIZATIONS: dict[str, Callable[[], Any]] = {
    "int8": partial(inc.PostTrainingQuantConfig, approach="dynamic"),
    "int8 in every layer": partial(inc.PostTrainingQuantConfig, approach="dynamic", op_type_dict=EVERY_LAYER),
    "4 bits": four_bits,
}


@dataclass(frozen=True)
class Family:
    model: str
    head: str  # What follows `INCModel` in the name of its class.
    workload: str  # A method of the runner.
    work: str  # The same in words.
    targets: dict[tuple[str, str], float]  # By the part that is timed, and the engine that it is held against.
    quantization: str = "int8"


FAMILIES = {
    "whisper": Family(
        "openai/whisper-tiny", "ForSpeechSeq2Seq", "transcribe", "48 tokens", {(WHOLE, FLOAT): 4, (WHOLE, OPENVINO): 1}
    ),
    "t5": Family("google/flan-t5-small", "ForSeq2SeqLM", "translate", "64 tokens in, 48 out", {(WHOLE, FLOAT): 5}),
    "smolvlm": Family(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "ForVision2Seq",
        "describe",
        "one image of 512 x 512",
        {(DECODE, FLOAT): 8, (FIRST_TOKEN, FLOAT): 4},
        "4 bits",
    ),
    "modernbert": Family("answerdotai/ModernBERT-base", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}),
    "modernbert-int8": Family(
        "answerdotai/ModernBERT-base", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}, "int8 in every layer"
    ),
    "mpnet": Family("sentence-transformers/all-mpnet-base-v2", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}),
}


def convert(family: Family, options: Namespace) -> dict[str, Engine]:
    source, kept = find_checkpoint(family.model, options.work_dir)

    def quantize(folder: Path) -> None:
        Model.load(source, family.head, quantization_config=QUANTIZATIONS[family.quantization]()).save_pretrained(
            folder
        )

    ours = cached(kept / f"ours-{family.quantization.replace(' ', '-')}", quantize, options.remake)
    engines = [Engine(FLOAT, "pretrained.Model", source), Engine(OURS, "ours.Model", ours)]
    if (WHOLE, OPENVINO) in family.targets:
        export = [python_of("openvino", options.work_dir).with_name("optimum-cli"), "export", "openvino", "-m", source]
        export += ["--task", "automatic-speech-recognition-with-past", "--weight-format", "int8"]
        engines += [
            Engine(OPENVINO, "openvino.Whisper", cached(kept / "openvino-int8", partial(run, *export)), "openvino")
        ]
    return {engine.title: engine for engine in engines}


def figures(family: Family, seconds: dict[str, Seconds]) -> list[Row]:
    title, rows = f"{Path(family.model).name}, {family.quantization}, {family.work}", []
    for (part, engine), target in family.targets.items():
        ours, theirs = seconds[OURS][part], seconds[engine][part]
        cells = f"{1000 * ours:,.2f} ms", f"{engine}, {1000 * theirs:,.2f} ms"
        rows.append(figure(title if part == WHOLE else f"{title}, {part}", *cells, theirs / ours, target))
    return rows


def measure(family: Family, options: Namespace) -> list[Row]:
    engines = convert(family, options)
    if options.convert_only:
        return []
    with started(engines, options, head=family.head) as workers:
        turns = {name: partial(worker.call, family.workload) for (name, _), worker in workers.items()}
        return figures(family, best_seconds(turns, options.rounds))
