"""Exports each folder, and runs the file in llama.cpp's own programs."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks.harness.divergence import WINDOW_TOKENS, mean_divergences, read_windows
from benchmarks.harness.options import Parser, absolute, existing_file
from benchmarks.harness.report import Row, print_table
from benchmarks.harness.venvs import OPTIMUM_CLI, run
from benchmarks.runners import llama_programs
from benchmarks.runners.ours import stored_bytes
from benchmarks.runners.pretrained import logits_of
from optimum.intel.neural_compressor import INCModelForCausalLM


def divergence(folder: Path, file: Path, text: Path) -> float:
    """The mean of KL(our model ‖ llama.cpp), with each window as llama.cpp tokenizes it."""
    model, tokenizer = INCModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    passages = {}
    for passage in map(tokenizer.decode, read_windows(folder, text)):
        while len(tokenizer.encode(passage)) % llama_programs.TOKEN_MULTIPLE:
            passage = passage[:-1]
        passages[tuple(tokenizer.encode(passage))] = passage

    def theirs(window: list[int]) -> np.ndarray:
        ids, logits = llama_programs.logits_of(file, passage := passages[tuple(window)], 2 * WINDOW_TOKENS)
        if ids.tolist() != window:
            raise RuntimeError(f"llama.cpp and the tokenizer of {folder} disagree on {passage!r}.")
        return logits.numpy()

    return mean_divergences(partial(logits_of, model), {file: theirs}, list(map(list, passages)))[file]


def measure(folder: Path, text: Path) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        run(OPTIMUM_CLI, "inc", "export", "-m", folder, "-o", file := Path(scratch, "model.gguf"), "--format", "gguf")
        sizes = {"Folder, MB": f"{stored_bytes(folder) / 1e6:.1f}", "GGUF, MB": f"{file.stat().st_size / 1e6:.1f}"}
        return {"Model": folder.name, **sizes, "KL of llama.cpp from it": f"{divergence(folder, file, text):.4f}"}


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("export")
    parser.add_argument("folders", type=absolute, nargs="+", help="quantized models")
    parser.add_argument("--text", type=existing_file, required=True, help="a text of at least 4,096 tokens")
    options = parser.parse(arguments)
    if program := llama_programs.missing_program():
        parser.error(f"{program} is not on the PATH: install llama.cpp")
    print_table(measure(folder, options.text) for folder in options.folders)


if __name__ == "__main__":
    main()
