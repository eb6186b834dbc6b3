"""Real models of speech, text and images, against themselves in float32 and in a peer."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import venvs
from benchmarks.checkpoints import cache_folder, find_checkpoint
from benchmarks.commands import run
from benchmarks.conversion.cache import cached
from benchmarks.families.figures import Figure
from benchmarks.families.random_model import four_bits
from benchmarks.families.workloads import DECODE, FIRST_TOKEN, WHOLE
from benchmarks.worker import Worker
from optimum.intel import neural_compressor as inc

FLOAT, OURS, OPENVINO = "float32", "ours", "OpenVINO GenAI"
EVERY_LAYER = {"Linear": {"weight": {"dtype": "int8"}}}
QUANTIZATIONS: dict[str, Callable[[], Any]] = {
    "int8": partial(inc.PostTrainingQuantConfig, approach="dynamic"),
    "int8 in every layer": partial(inc.PostTrainingQuantConfig, approach="dynamic", op_type_dict=EVERY_LAYER),
    "4 bits": four_bits,
}


@dataclass(frozen=True)
class Row:
    model: str
    head: str  # What follows `INCModel` in the name of its class.
    workload: str  # A function of `workloads`.
    work: str  # The same in words.
    targets: dict[tuple[str, str], float]  # By the part that is timed, and the engine that it is held against.
    quantization: str = "int8"


ROWS = {
    "whisper": Row(
        "openai/whisper-tiny", "ForSpeechSeq2Seq", "transcribe", "48 tokens", {(WHOLE, FLOAT): 4, (WHOLE, OPENVINO): 1}
    ),
    "t5": Row("google/flan-t5-small", "ForSeq2SeqLM", "translate", "64 tokens in, 48 out", {(WHOLE, FLOAT): 5}),
    "smolvlm": Row(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "ForVision2Seq",
        "describe",
        "one image of 512 x 512",
        {(DECODE, FLOAT): 8, (FIRST_TOKEN, FLOAT): 4},
        "4 bits",
    ),
    "modernbert": Row("answerdotai/ModernBERT-base", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}),
    "modernbert-int8": Row(
        "answerdotai/ModernBERT-base", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}, "int8 in every layer"
    ),
    "mpnet": Row("sentence-transformers/all-mpnet-base-v2", "", "encode", "1 x 32 tokens", {(WHOLE, FLOAT): 8}),
}


def convert(row: Row, options: Namespace) -> dict[str, tuple[Path, Path]]:
    """Each engine's interpreter and folder."""
    source = find_checkpoint(row.model)
    cache, python = cache_folder(options.work_dir, row.model, source), Path(sys.executable)

    def quantize(folder: Path) -> None:
        model_class, config = getattr(inc, f"INCModel{row.head}"), QUANTIZATIONS[row.quantization]()
        model_class.from_pretrained(source, quantization_config=config).save_pretrained(folder)

    ours = cached(cache / f"ours-{row.quantization.replace(' ', '-')}", quantize, options.remake)
    engines = {FLOAT: (python, source), OURS: (python, ours)}
    if any(engine == OPENVINO for _, engine in row.targets):
        peer = venvs.openvino(options.work_dir)
        export: list[str | Path] = [peer.with_name("optimum-cli"), "export", "openvino", "-m", source]
        export += ["--task", "automatic-speech-recognition-with-past", "--weight-format", "int8"]
        engines[OPENVINO] = peer, cached(cache / "openvino-int8", partial(run, *export))
    return engines


def best_turns(workers: dict[str, Any], rounds: int) -> dict[str, dict[str, float]]:
    """Each engine's least seconds for each part. They take turns, and the first round only warms up."""
    _, *timed = [{engine: worker.call("turn") for engine, worker in workers.items()} for _ in range(rounds + 1)]
    return {
        engine: {part: min(turns[engine][part] for turns in timed) for part in parts}
        for engine, parts in timed[0].items()
    }


def figures(row: Row, seconds: dict[str, dict[str, float]]) -> list[Figure]:
    title = f"{Path(row.model).name}, {row.quantization}, {row.work}"
    return [
        Figure(
            title if part == WHOLE else f"{title}, {part}",
            f"{1000 * seconds[OURS][part]:,.2f} ms",
            f"{engine}, {1000 * seconds[engine][part]:,.2f} ms",
            seconds[engine][part] / seconds[OURS][part],
            target,
        )
        for (part, engine), target in row.targets.items()
    ]


def run_row(row: Row, options: Namespace) -> list[Figure]:
    engines = convert(row, options)
    if options.convert_only:
        return []
    with ExitStack() as stack:
        workers = {}
        for engine, (python, folder) in engines.items():
            workers[engine] = worker = Worker(python, engine, {}, "benchmarks.families.server")
            stack.callback(worker.close)
            worker.call("load", folder=str(folder), head=row.head, workload=row.workload, threads=options.threads)
        return figures(row, best_turns(workers, options.rounds))
