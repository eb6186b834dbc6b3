"""Language models at their real shapes: decoding against the memory's bandwidth, and prompts against a Llama's."""

import json
import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoModelForCausalLM

from benchmarks.conversion.cache import cached, digest
from benchmarks.families.figures import Figure
from benchmarks.families.random_model import write_random_model
from benchmarks.families.shapes import LLAMA, Shape
from benchmarks.results import DEFAULT_SETTING, Trial
from benchmarks.rounds import make_prompts, run_rounds
from benchmarks.runners.ours import stored_bytes
from benchmarks.worker import Worker

PROMPT_TOKENS, NEW_TOKENS = 256, 24
DECODE_TARGET, PROMPT_TARGET = 0.75, 0.7


def convert(shape: Shape, options: Namespace) -> Path:
    name = f"{shape.title}-random-{digest(json.dumps(shape.sizes).encode())}"
    return cached(options.work_dir / "models" / name, partial(write_random_model, shape.config()), options.remake)


def prompt_operations(config: Any) -> int:
    """For each token, in the linear layers. The head runs only for the last, as do blocks that write no KV cache."""
    stack = skeleton(config).base_model
    del stack.layers[len(stack.layers) - getattr(config, "num_kv_shared_layers", 0) :]
    return 2 * sum(module.weight.numel() for module in stack.modules() if isinstance(module, nn.Linear))


def bytes_read(config: Any, folder: Path) -> int:
    """For each new token: all tensors but the tables of which it reads one row. Caches and states don't count."""
    model = skeleton(config)
    tables = {name: module for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    unread = {name for name, table in tables.items() if table.weight is not model.get_output_embeddings().weight}
    if config.tie_word_embeddings:
        unread.add("lm_head")  # Its scales are stored twice.
    total = stored_bytes(folder)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            total -= sum(file.get_tensor(key).nbytes for key in file.offset_keys() if key.rpartition(".")[0] in unread)
    return total


def skeleton(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def figures(trials: dict[str, Trial], shape: Shape, folder: Path, bandwidth: float) -> list[Figure]:
    """`trials` are by title, and hold Llama's."""
    title, trial = f"{shape.title}, random weights, 4 bits", trials[shape.title]
    decoded, read = max(trial.decode_rates), bytes_read(shape.config(), folder)
    decode = Figure(
        f"{title}, decode",
        f"{decoded:.1f} tokens/s of {read / 1e6:,.0f} MB",
        f"memory, {bandwidth / 1e9:.1f} GB/s",
        decoded * read / bandwidth,
        DECODE_TARGET,
        is_share=True,
    )
    if shape is LLAMA:
        return [decode]
    ours, llama = (max(trials[each.title].prompt_rates) * prompt_operations(each.config()) for each in (shape, LLAMA))
    prompt = Figure(
        f"{title}, prompt of {PROMPT_TOKENS}",
        f"{ours / 1e9:,.0f} billion operations/s",
        f"{LLAMA.title}, {llama / 1e9:,.0f}",
        ours / llama,
        PROMPT_TARGET,
        is_share=True,
    )
    return [decode, prompt]


def run_row(shape: Shape, options: Namespace) -> list[Figure]:
    shapes = [LLAMA] if shape is LLAMA else [shape, LLAMA]
    folders = [convert(each, options) for each in shapes]
    if options.convert_only:
        return []
    prompts = make_prompts(options.rounds + 1, PROMPT_TOKENS, min(each.config().vocab_size for each in shapes))
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(Path(sys.executable), "ours", {}))) for _ in shapes]
        trials = {}
        for each, folder, worker in zip(shapes, folders, workers, strict=True):
            facts = worker.call("load", folder=str(folder), threads=options.threads, context=PROMPT_TOKENS + NEW_TOKENS)
            trials[each.title] = Trial(DEFAULT_SETTING, **facts)
        bandwidth = run_rounds(list(zip(workers, trials.values(), strict=True)), prompts, NEW_TOKENS)
    return figures(trials, shape, folders[0], bandwidth)
