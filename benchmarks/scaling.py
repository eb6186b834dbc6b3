"""One model at several batch sizes and thread counts."""

import os
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.divergence import mean_divergences, read_windows
from benchmarks.harness.options import Parser, at_least, existing_file
from benchmarks.harness.report import machine, print_table
from benchmarks.harness.turns import best_seconds
from benchmarks.runners.base import DECODE, FIRST_TOKEN, GREEDY, Seconds
from benchmarks.runners.pretrained import logits_of, time_generate
from optimum.intel.neural_compressor import INCModelForCausalLM

PROMPT_TOKENS = 256


def turn(model: Any, batch: int, threads: int) -> Seconds:
    """For one token of the whole batch."""
    torch.set_num_threads(threads)
    ids = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS))
    seconds = time_generate(model, input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY)
    return {"Prompt": seconds[FIRST_TOKEN] / ids.numel(), "Decode": seconds[DECODE] / batch}


def main(arguments: list[str] | None = None) -> None:
    add = (parser := Parser("scaling", rounds=3)).add_argument
    add("folder")
    add("--text", type=existing_file, help="text to compare the two paths on")
    add("--batches", type=at_least(1), nargs="*", default=[2, 4, 8], help="beside 1")
    options = parser.parse(arguments)
    model = INCModelForCausalLM.from_pretrained(options.folder)
    cases = [(1, 1), *((batch, options.threads) for batch in (1, *options.batches))]
    seconds = best_seconds({case: partial(turn, model, *case) for case in cases}, options.rounds)
    usual = seconds[1, options.threads]
    print(f"{machine()}. In brackets, against batch 1 on all threads.")
    print_table(
        {"Batch": str(batch), "Threads": str(threads)}
        | {f"{part}, tokens/s": f"{1 / own:,.1f} ({usual[part] / own:.2f} x)" for part, own in parts.items()}
        for (batch, threads), parts in seconds.items()
    )
    if options.text:
        native = partial(logits_of, model)
        general = mock.patch.dict(os.environ, OPTIMUM_INC_RUNTIME="0")(native)
        kl = mean_divergences(general, {"native": native}, read_windows(options.folder, options.text))["native"]
        print(f"KL of the native path from the general one: {kl:.4f}")


if __name__ == "__main__":
    main()
