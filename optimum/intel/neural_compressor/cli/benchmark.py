"""`optimum-cli inc benchmark`"""

import json
import time
from argparse import Namespace
from typing import Any

import torch
from tqdm.auto import trange

from ..data.tokenizer import within_context
from ..evaluation.memory import watch_memory
from ..evaluation.speed import Speed, measure_speed
from ..kernels.devices import CPU, describe, find_device
from ..tables import format_table
from .env import kernel_in_use
from .models import language_model_class, load_language_model, reference_of, source_of

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 256, 48, 3
ROWS = {
    "prompt_tokens_per_second": "Prompt, tokens a second",
    "decode_tokens_per_second": "Decode, tokens a second",
    "load_seconds": "Load, seconds",
    "peak_memory_mb": "Peak memory, MB",
}


def run(args: Namespace) -> None:
    device = find_device(args.device, "--device")
    reference = reference_of(args)
    sources = {"model": source_of(args, args.model)} | ({"reference": reference} if reference else {})
    for source in sources.values():
        language_model_class(source)  # This also imports the model's code, which is no part of loading it.
    models: dict[str, Any] = {}
    results: dict[str, dict[str, float]] = {}
    for role, source in sources.items():
        with watch_memory(device) as peak:
            start = time.perf_counter()
            models[role] = load_language_model(source, device)
            seconds = time.perf_counter() - start
            total = within_context(PROMPT_TOKENS + NEW_TOKENS, *models.values())
            new_tokens = min(NEW_TOKENS, total // 2)
            measure_speed(models[role], total - new_tokens, new_tokens, seed=0)
        results[role] = {"load_seconds": seconds, "peak_memory_mb": peak.bytes / 1e6}

    speeds: dict[str, list[Speed]] = {role: [] for role in sources}
    for seed in trange(1, ROUNDS + 1, desc="Timing", unit="round", leave=False):
        for role, model in models.items():  # In turns, so that a slow moment of the machine hits both.
            speeds[role].append(measure_speed(model, total - new_tokens, new_tokens, seed))
    for role, rounds in speeds.items():
        results[role]["prompt_tokens_per_second"] = max(speed.prompt for speed in rounds)
        results[role]["decode_tokens_per_second"] = max(speed.decode or 0 for speed in rounds)

    threads, kernel = torch.get_num_threads(), kernel_in_use() if device == CPU else describe(device)
    if args.json:
        setting = {"prompt_tokens": total - new_tokens, "new_tokens": new_tokens, "threads": threads}
        print(json.dumps(setting | {"kernel": kernel} | results, indent=2))
        return
    print(f"{total - new_tokens} prompt tokens, then {new_tokens}; best of {ROUNDS}; {threads} threads; {kernel}")
    rows = []
    for key, title in ROWS.items():
        values = [result[key] for result in results.values()]
        ratio = [f"{values[0] / values[1]:,.2f}" if values[1] else ""] if reference else []
        rows.append([title, *(f"{value:,.2f}" for value in values), *ratio])
    print(format_table(["", *sources, *["ratio"] * bool(reference)], rows))
