"""How far llama.cpp, on an exported file, is from the model that was exported.

python -m benchmarks.export --text wikitext2-test.txt smol-int4 smol-int8
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.divergence import WINDOW_TOKENS, mean_divergences, split_windows
from benchmarks.llama_programs import TOKEN_MULTIPLE, logits_of, missing_program
from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.cli import export
from optimum.intel.neural_compressor.cli.models import weight_bytes
from optimum.intel.neural_compressor.model_files import Source


@torch.no_grad()
def measure(folder: str, file: Path, text: str) -> float:
    """The mean of KL(our model ‖ llama.cpp), with each window as llama.cpp tokenizes it."""
    model, tokenizer = INCModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    divergences = []
    for window in split_windows(tokenizer.encode(text, add_special_tokens=False)):
        passage = tokenizer.decode(window)
        while len(tokenizer.encode(passage)) % TOKEN_MULTIPLE:
            passage = passage[:-1]
        ids, theirs = logits_of(file, passage, 2 * WINDOW_TOKENS)
        if ids.tolist() != tokenizer.encode(passage):
            raise RuntimeError(f"llama.cpp and the tokenizer of {folder} disagree on {passage!r}.")
        ours = model(ids[None]).logits[0]
        engines = {"llama.cpp": lambda _, theirs=theirs: theirs.numpy()}
        divergences.append(mean_divergences(lambda _, ours=ours: ours.numpy(), engines, [window])["llama.cpp"])  # type: ignore[misc]
    return sum(divergences) / len(divergences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", help="quantized models")
    parser.add_argument("--text", type=Path, required=True, help="a text of at least 4,096 tokens")
    args = parser.parse_args()
    if program := missing_program():
        sys.exit(f"{program} is not on the PATH: install llama.cpp.")
    text = args.text.read_text(encoding="utf-8")[:100_000]
    print("| Model | Folder, MB | GGUF, MB | KL of llama.cpp from it |\n|---|---:|---:|---:|")
    for folder in args.folders:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "model.gguf")
            with contextlib.redirect_stdout(sys.stderr):
                export.run(argparse.Namespace(model=folder, output=str(file), format="gguf"))
            sizes = f"{weight_bytes(Source(str(folder))) / 1e6:.1f} | {file.stat().st_size / 1e6:.1f}"
            print(f"| {Path(folder).name} | {sizes} | {measure(folder, file, text):.4f} |", flush=True)


if __name__ == "__main__":
    main()
