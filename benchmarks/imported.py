"""An imported GPTQ model beside one of our own."""

import json
import statistics
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.cache import cached, digest, find_checkpoint
from benchmarks.harness.divergence import mean_divergences, read_windows
from benchmarks.harness.options import Parser, existing_file
from benchmarks.harness.report import machine, print_table
from benchmarks.harness.turns import take_turns
from benchmarks.harness.venvs import convert_in, python_of
from benchmarks.runners.base import DECODE, FIRST_TOKEN, GREEDY, Seconds
from benchmarks.runners.pretrained import logits_of, time_generate
from optimum.intel.neural_compressor import INCModelForCausalLM, INCWeightQuantizationConfig

SCHEME = {"bits": 4, "group_size": 128, "sym": True}
CALIBRATION_WINDOWS, PROMPT_TOKENS = 4, 256
OURS, TARGET = "Ours, rounded to nearest", 0.9


def gptqmodel_folder(source: Path, kept: Path, desc_act: bool, options: Namespace) -> Path:
    def write(folder: Path) -> None:
        job = SCHEME | {"desc_act": desc_act}, read_windows(source, options.calibration)[:CALIBRATION_WINDOWS]
        convert_in(python_of("gptqmodel", options.work_dir), "gptqmodel", source, folder, *map(json.dumps, job))

    name = f"gptqmodel-{'act-order' if desc_act else 'plain'}-{digest(options.calibration.read_bytes())}"
    return cached(kept / name, write, options.remake)


def turn(model: Any) -> Seconds:
    ids = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS))
    return time_generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY)


def main(arguments: list[str] | None = None) -> None:
    add = (parser := Parser("imported", rounds=15, converts=True)).add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    add("--calibration", type=existing_file, required=True, help="text for GPTQModel")
    add("--text", type=existing_file, help="text to measure KL on")
    options, load = parser.parse(arguments), INCModelForCausalLM.from_pretrained
    source, kept = find_checkpoint(options.model, options.work_dir)
    plain, ordered = (gptqmodel_folder(source, kept, desc_act, options) for desc_act in (False, True))
    if options.convert_only:
        return
    models = {
        OURS: load(source, quantization_config=INCWeightQuantizationConfig(**SCHEME)),  # type: ignore[arg-type]
        "GPTQ": load(plain),
        "GPTQ, act-order": load(ordered),
        "GPTQ, `embedding_bits=16`": load(plain, embedding_bits=16),
    }
    seconds = take_turns({name: partial(turn, model) for name, model in models.items()}, options.rounds)

    def ratio(name: str, part: str) -> float:
        return statistics.median(ours[part] / own[part] for ours, own in zip(seconds[OURS], seconds[name], strict=True))

    rows = {name: {"Model": name, "MB": f"{model.get_memory_footprint() / 1e6:.1f}"} for name, model in models.items()}
    for name, row in rows.items():
        row |= {"Prompt": f"{ratio(name, FIRST_TOKEN):.2f} x", "Decode": f"{ratio(name, DECODE):.2f} x"}
    if options.text:
        logits = {name: partial(logits_of, model) for name, model in models.items()}
        reference = partial(logits_of, load(source, dtype=torch.float32))
        for name, kl in mean_divergences(reference, logits, read_windows(source, options.text)).items():
            rows[name]["KL"] = f"{kl:.4f}"
    rate = 1 / statistics.median(each[DECODE] for each in seconds[OURS])
    print(f"{options.model} on {machine()}. Ours decodes {rate:.0f} tokens a second.")
    print_table(rows.values())
    is_met = min(ratio(name, DECODE) for name in ("GPTQ", "GPTQ, act-order")) >= TARGET
    print(f"The target, to decode at {TARGET} x or more, is {'met' if is_met else 'missed'}.")


if __name__ == "__main__":
    main()
