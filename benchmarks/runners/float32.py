"""Stock Transformers in float32: the reference for error."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.runners.pretrained import PretrainedRunner


def load(folder: Path, threads: int, context: int) -> PretrainedRunner:
    torch.set_num_threads(threads)
    return PretrainedRunner(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
