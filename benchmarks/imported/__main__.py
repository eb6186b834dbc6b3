"""Decoding a model that GPTQModel quantized, with and without act-order, beside our own of the same scheme."""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import venvs
from benchmarks.checkpoints import cache_folder, find_checkpoint, read_windows
from benchmarks.commands import run
from benchmarks.conversion.cache import cached, digest
from benchmarks.divergence import mean_divergences
from benchmarks.machine import cpu_name
from benchmarks.options import add_common, at_least, existing_file
from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig
from optimum.intel.neural_compressor.evaluation.speed import measure_speed

SCHEME = {"bits": 4, "group_size": 128, "sym": True}
CALIBRATION_WINDOWS, PROMPT_TOKENS, NEW_TOKENS = 4, 256, 48
OURS, TARGET = "Ours, rounded to nearest", 0.9


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.imported", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--calibration", type=existing_file, required=True, help="text for GPTQModel")
    add("--text", type=existing_file, help="text to measure KL on (default: no KL)")
    add("--rounds", type=at_least(1), default=15, help="default: %(default)s")
    add_common(parser)
    return parser.parse_args(arguments)


def gptqmodel_folder(options: argparse.Namespace, source: Path, desc_act: bool) -> Path:
    def write(folder: Path) -> None:
        windows = read_windows(source, options.calibration)[:CALIBRATION_WINDOWS]
        job = {"source": str(source), "folder": str(folder), "windows": windows}
        (path := folder.with_name("job.json")).write_text(
            json.dumps(job | {"options": SCHEME | {"desc_act": desc_act}})
        )
        run(venvs.gptqmodel(options.work_dir), "-m", "benchmarks.imported.produce", path)

    name = f"gptqmodel-{'act-order' if desc_act else 'plain'}-{digest(options.calibration.read_bytes())}"
    return cached(cache_folder(options.work_dir, options.model, source) / name, write)


@torch.no_grad()
def logits(model: Any, window: list[int]) -> Any:
    return model(torch.tensor([window])).logits[0].numpy()


def main() -> None:
    options = parse()
    torch.set_num_threads(options.threads)
    source, load = find_checkpoint(options.model), INCModelForCausalLM.from_pretrained
    plain, ordered = (gptqmodel_folder(options, source, desc_act) for desc_act in (False, True))
    if options.convert_only:
        return
    models = {
        OURS: load(source, quantization_config=INCWeightQuantizationConfig(**SCHEME)),  # type: ignore[arg-type]
        "GPTQ": load(plain),
        "GPTQ, act-order": load(ordered),
        "GPTQ, `embedding_bits=16`": load(plain, embedding_bits=16),
    }
    _, *rounds = [
        {name: measure_speed(model, PROMPT_TOKENS, NEW_TOKENS, seed) for name, model in models.items()}
        for seed in range(options.rounds + 1)
    ]
    divergences = {}
    if options.text:
        engines = {name: partial(logits, model) for name, model in models.items()}
        reference = partial(logits, load(source, dtype=torch.float32))
        divergences = mean_divergences(reference, engines, read_windows(source, options.text))

    def ratio(name: str, phase: str) -> float:
        return statistics.median(getattr(each[name], phase) / getattr(each[OURS], phase) for each in rounds)

    rate = statistics.median(each[OURS].decode or 0 for each in rounds)
    print(f"{options.model}, {cpu_name()}, {options.threads} threads. Ours decodes {rate:.0f} tokens a second.\n")
    print("| Model | Memory, MB | Prompt | Decode | KL |\n|---|---:|---:|---:|---:|")
    for name, model in models.items():
        speeds = f"{ratio(name, 'prompt'):.2f} x | {ratio(name, 'decode'):.2f} x"
        error = f"{divergences[name]:.4f}" if divergences else ""
        print(f"| {name} | {model.get_memory_footprint() / 1e6:.1f} | {speeds} | {error} |")
    is_met = min(ratio(name, "decode") for name in ("GPTQ", "GPTQ, act-order")) >= TARGET
    print(f"\nThe target, to decode at {TARGET} x or more, is {'met' if is_met else 'missed'}.")


if __name__ == "__main__":
    main()
