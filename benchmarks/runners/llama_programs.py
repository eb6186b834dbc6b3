"""llama.cpp's own programs, from the PATH, and the F16 file that its quantizer reads."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from optimum.intel.neural_compressor.checkpoint.gguf.header import Header
from optimum.intel.neural_compressor.checkpoint.gguf.writer import write_gguf

PROGRAMS = ("llama-results", "llama-tokenize")
# llama-results leaves no room for padding after the ids, and aborts on any other number of them.
TOKEN_MULTIPLE = 4


def missing_program() -> str | None:
    return next((program for program in PROGRAMS if not shutil.which(program)), None)


def write_f16(source: Path, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data = parameter.data.to(torch.float16)
    write_gguf(model, Header(model.config, None, model.generation_config), path)  # Every engine is given token ids.


def tokens_of(model: Path, text: str) -> list[int]:
    command = ["llama-tokenize", "-m", str(model), "--ids", "--no-escape", "--stdin"]
    return json.loads(_output_of(command, text))


def logits_of(model: Path, text: str, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The text's token ids, and the logits after each. It needs a multiple of `TOKEN_MULTIPLE` tokens."""
    with tempfile.TemporaryDirectory() as folder:
        prompt, results = Path(folder, "prompt.txt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode() + b"\n")  # It drops one newline at the end.
        command = ["llama-results", "-m", str(model), "-f", str(prompt), "--no-escape", "-o", str(results)]
        _output_of([*command, "-c", str(context), "-b", str(context), "-t", str(torch.get_num_threads())])
        ids, logits = (torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors)
    return ids.long(), logits.view(len(ids), -1)


def _output_of(command: list[str], text: str = "") -> bytes:
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    if result.returncode:
        raise RuntimeError(
            f"{command[0]} ended with {result.returncode}:\n{result.stderr.decode(errors='replace')[-2000:]}"
        )
    return result.stdout
