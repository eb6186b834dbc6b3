"""LoRA on a quantized model: a step's memory and time beside float32, and how much of an adapter a merge keeps."""

import argparse
import copy
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from optimum.intel.neural_compressor.evaluation.memory import watch_memory
from optimum.intel.neural_compressor.evaluation.speed import measure_speed
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.nn.layers import install
from optimum.intel.neural_compressor.nn.tensor import MatrixTensor

LENGTH, BATCH, SCORED_WINDOWS = 128, 2, 24
MERGE_BITS = (8, 6, 4)


def trainer(name: str, checkpointing: bool = False) -> tuple[Any, Callable[[torch.Tensor], None]]:
    """A model with adapters on all linear layers, and a function that takes one step."""
    torch.manual_seed(0)
    base = INCModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if checkpointing:
        base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-4)

    def step(ids: torch.Tensor) -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def peak_bytes(name: str, checkpointing: bool, ids: torch.Tensor) -> tuple[int, int]:
    with watch_memory() as peak:
        model, step = trainer(name, checkpointing)
        step(ids)
        step(ids)  # The optimizer has its state now.
    return model.get_memory_footprint(), peak.bytes


def compare_memory(options: argparse.Namespace) -> None:
    print("| Model | Checkpointing | Weights and adapters, MB | Peak, MB |\n|---|---|---:|---:|")
    for name in (options.model, options.reference):
        for checkpointing in (True, False):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                sizes = pool.apply(peak_bytes, (name, checkpointing, torch.randint(256, (1, LENGTH))))
            print(f"| {name} | {checkpointing} | {sizes[0] / 1e6:,.0f} | {sizes[1] / 1e6:,.0f} |", flush=True)


def compare_steps(options: argparse.Namespace) -> None:
    steps = [trainer(name)[1] for name in (options.model, options.reference)]
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + options.rounds):
        for step, times in zip(steps, seconds, strict=True):
            start = time.perf_counter()
            step(torch.randint(256, (1, LENGTH)))
            times.append(time.perf_counter() - start)
    ours, theirs = (statistics.median(times[1:]) for times in seconds)
    print(f"A step takes {ours:.2f} s, and in float32 {theirs:.2f} s: {theirs / ours:.2f} x.")


def windows_of(path: Path, name: str) -> torch.Tensor:
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(path.read_text(encoding="utf-8")).input_ids)
    windows = ids.unfold(0, LENGTH, LENGTH)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def train(options: argparse.Namespace) -> None:
    model, step = trainer(options.model)
    for number, ids in enumerate(windows_of(options.text, options.model).split(BATCH)[: max(options.steps)], 1):
        step(ids)
        if number in options.steps:
            model.save_pretrained(options.output / str(number))


@torch.no_grad()
def rounded_to_nearest(model: Any) -> Any:
    """The usual merge, for comparison: the sum is quantized anew, with the same scheme."""
    for layer in [module for module in model.modules() if hasattr(module, "lora_A")]:
        old = layer.base_layer.weight.matrices[0]
        weight = round_to_nearest(old.dequantize() + layer.get_delta_weight("default"), old.scheme)
        install(MatrixTensor([pack(weight)], torch.float32), [(layer.base_layer, "weight")])
    return model.unload()


def compare_merges(options: argparse.Namespace) -> None:
    base = INCModelForCausalLM.from_pretrained(options.model)
    adapted = PeftModel.from_pretrained(copy.deepcopy(base), options.adapter)
    models = {"No adapter": base, "Rounded to nearest": rounded_to_nearest(copy.deepcopy(adapted))}
    models |= {f"bits={bits}": copy.deepcopy(adapted).merge_and_unload(bits=bits) for bits in MERGE_BITS}
    if options.text is None:
        models["Not merged"] = adapted
        speeds = [[measure_speed(model, 16, 64, seed).decode or 0 for model in models.values()] for seed in range(5)]
        for name, column in zip(models, zip(*speeds, strict=True), strict=True):
            print(f"{name}: {statistics.median(column):.1f} tokens/s")
        return
    windows = list(windows_of(options.text, options.model)[:SCORED_WINDOWS])
    errors = {name: measure_divergence(model, adapted, windows) for name, model in models.items()}
    before, learnt = torch.tensor([(first := errors["No adapter"]).perplexity, first.reference_perplexity]).log()
    print(f"Loss {before:.3f}, with the adapter {learnt:.3f}.\n| Merge | MB | Gain kept | KL |\n|---|---:|---:|---:|")
    for name, error in errors.items():
        kept = (before - torch.tensor(error.perplexity).log()) / (before - learnt)
        print(f"| {name} | {models[name].get_memory_footprint() / 1e6:.0f} | {kept:.0%} | {error.kl:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a quantized folder")
    commands = parser.add_subparsers(required=True)
    for name, run in {"memory": compare_memory, "steps": compare_steps}.items():
        (command := commands.add_parser(name)).set_defaults(run=run)
        command.add_argument("reference", help="the float model")
    command.add_argument("--rounds", type=int, default=5)
    (command := commands.add_parser("train")).set_defaults(run=train)
    command.add_argument("text", type=Path)
    command.add_argument("output", type=Path, help="gets a folder for each number of steps")
    command.add_argument("--steps", type=int, nargs="+", default=[10, 60])
    (command := commands.add_parser("merge")).set_defaults(run=compare_merges)
    command.add_argument("adapter")
    command.add_argument("--text", type=Path, help="to score on; without it, decoding is timed")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
