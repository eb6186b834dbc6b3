"""One quantized folder against itself: batches, threads, and the native path against the general one.

python -m benchmarks.scaling FOLDER --text TEST.txt
"""

import argparse
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoTokenizer

from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.data.windows import token_windows
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence
from optimum.intel.neural_compressor.evaluation.speed import Stopwatch
from optimum.intel.neural_compressor.runtime.scope import SWITCH

PROMPT_TOKENS, NEW_TOKENS = 256, 48


def rates(model: Any, batch: int, threads: int) -> torch.Tensor:
    """Prompt and decode tokens a second, over the whole batch."""
    torch.set_num_threads(threads)
    ids = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS))
    stopwatch = Stopwatch()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, stopping_criteria=[stopwatch], **lengths)
    speed = stopwatch.speed(PROMPT_TOKENS)
    return batch * torch.tensor([speed.prompt, speed.decode])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--text", type=Path, help="text to compare the two paths on")
    parser.add_argument("--batches", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, threads = INCModelForCausalLM.from_pretrained(options.folder), torch.get_num_threads()

    cases = [(1, 1), *((batch, threads) for batch in (1, *options.batches))]
    best = {case: torch.zeros(2) for case in cases}
    for _ in range(options.rounds):
        for case in best:
            best[case] = torch.maximum(best[case], rates(model, *case))
    print(
        "| Batch | Threads | Prompt, tokens/s | Decode, tokens/s | Against batch 1 on all threads |\n"
        + "|---" * 5
        + "|"
    )
    for (batch, count), pair in best.items():
        ratios = pair / best[1, threads]
        print(f"| {batch} | {count} | {pair[0]:.0f} | {pair[1]:.1f} | {ratios[0]:.2f} / {ratios[1]:.2f} |")

    if options.text:

        def general(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.dict(os.environ, {SWITCH: "0"}):
                return model(*args, **kwargs)

        windows = token_windows(options.text, AutoTokenizer.from_pretrained(options.folder), 8, 512)
        print(f"\nKL of the native path from the general one: {measure_divergence(model, general, windows).kl:.4f}")


if __name__ == "__main__":
    main()
