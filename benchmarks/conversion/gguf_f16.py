"""Writes a checkpoint as the F16 GGUF that llama.cpp's quantizer reads."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor.checkpoint.gguf.header import Header
from optimum.intel.neural_compressor.checkpoint.gguf.writer import write_gguf


def write_f16(source: Path, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.to(torch.float16)
    write_gguf(model, Header(model.config, None, model.generation_config), path)  # Every engine is given token ids.
