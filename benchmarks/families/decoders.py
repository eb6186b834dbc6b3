"""Language models at their real shapes: decoding against the memory's bandwidth, and prompts against a Llama's."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoModelForCausalLM

from benchmarks.families import figure
from benchmarks.families.random_model import write_random_model
from benchmarks.families.shapes import LLAMA, Shape
from benchmarks.harness.cache import cached, digest
from benchmarks.harness.engines import Engine, started
from benchmarks.harness.report import Row
from benchmarks.harness.turns import MEMORY, best_seconds, memory_turn
from benchmarks.runners.base import DECODE, FIRST_TOKEN
from benchmarks.runners.ours import stored_bytes

PROMPT_TOKENS, NEW_TOKENS = 256, 24
DECODE_TARGET, PROMPT_TARGET, SHARE = 0.75, 0.7, "{:.1%}"


def convert(shape: Shape, options: Namespace) -> Path:
    name = f"{shape.title}-random-{digest(json.dumps(shape.sizes))}"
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


def figures(seconds: dict[str, Any], shape: Shape, folder: Path) -> list[Row]:
    """`seconds` are by title, and hold Llama's and the memory's."""
    title, step = f"{shape.title}, random weights, 4 bits", seconds[shape.title][DECODE]
    read, bandwidth = bytes_read(shape.config(), folder), 1 / seconds[MEMORY]
    cells = f"{1 / step:.1f} tokens/s of {read / 1e6:,.0f} MB", f"memory, {bandwidth / 1e9:.1f} GB/s"
    decode = figure(f"{title}, decode", *cells, read / step / bandwidth, DECODE_TARGET, SHARE)
    if shape is LLAMA:
        return [decode]
    ours, llama = (
        PROMPT_TOKENS * prompt_operations(each.config()) / seconds[each.title][FIRST_TOKEN] for each in (shape, LLAMA)
    )
    cells = f"{ours / 1e9:,.0f} billion operations/s", f"{LLAMA.title}, {llama / 1e9:,.0f}"
    return [decode, figure(f"{title}, prompt of {PROMPT_TOKENS}", *cells, ours / llama, PROMPT_TARGET, SHARE)]


def measure(shape: Shape, options: Namespace) -> list[Row]:
    shapes = [LLAMA] if shape is LLAMA else [shape, LLAMA]
    engines = {each.title: Engine(each.title, "ours.CausalLM", convert(each, options)) for each in shapes}
    if options.convert_only:
        return []
    vocabulary = min(each.config().vocab_size for each in shapes)
    with started(engines, options, vocabulary=vocabulary, context=PROMPT_TOKENS + NEW_TOKENS) as workers:
        turns = {name: partial(worker.call, "turn", PROMPT_TOKENS, NEW_TOKENS) for (name, _), worker in workers.items()}
        seconds = best_seconds({MEMORY: memory_turn, **turns}, options.rounds)
    return figures(seconds, shape, engines[shape.title].folder)
