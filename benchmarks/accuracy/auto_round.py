"""auto-round, scored through its dequantized weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.accuracy.entry import Duration, Job, Record, load_float
from benchmarks.harness.venvs import convert_in, python_of
from benchmarks.runners.auto_round import GROUP_SIZE, SAMPLES_A_STEP, STEPS, WEIGHTS_NAME, WINDOWS_NAME

SIZE_NOTE = "what its bits take with float16 scales and 8-bit embeddings; it is scored with float embeddings"


@dataclass(frozen=True)
class AutoRound:
    bits: int

    def __post_init__(self) -> None:
        if not 2 <= self.bits <= 8:
            raise ValueError(f"auto-round can't have {self.bits} bits: use 2 to 8.")

    def __str__(self) -> str:
        return f"auto-round {self.bits}"

    def check(self, job: Job) -> None:
        job.calibration_windows()

    def quantize(self, job: Job, folder: Path) -> Record:
        python = python_of("auto-round", job.work_dir)
        save_file({"windows": job.calibration_windows()}, folder / WINDOWS_NAME)
        start = Duration.now()
        convert_in(python, "auto_round", job.source, folder, self.bits)
        duration = Duration.now() - start
        with safe_open(folder / WEIGHTS_NAME, "pt") as weights, torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.source))
            size, version = packed_bytes(model, set(weights.keys()), self.bits), weights.metadata()["version"]
        title = f"auto-round {version}, {self.bits} bits, groups of {GROUP_SIZE}, {STEPS} steps of {SAMPLES_A_STEP}"
        return Record(str(self), title, size, duration, size_note=SIZE_NOTE)

    def load(self, job: Job, folder: Path) -> Any:
        model = load_float(job.source)
        with safe_open(folder / WEIGHTS_NAME, "pt") as weights:
            for name in weights.offset_keys():
                model.get_parameter(name).copy_(weights.get_tensor(name))
        return model


def packed_bytes(model: Any, rounded: set[str], bits: int) -> int:
    tables = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings())}
    total_bits = 0
    for name, weight in model.named_parameters():
        if name in rounded:
            total_bits += weight.numel() * bits + -(-weight.numel() // GROUP_SIZE) * (16 + bits)
        elif id(weight) in tables:
            total_bits += weight.numel() * 8 + len(weight) * 16
        else:
            total_bits += weight.numel() * 16
    return total_bits // 8
