"""The cosine of each token's last hidden state with float32's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.families.pretrained import QUANTIZATIONS
from benchmarks.harness.options import Parser, at_least, existing_file
from benchmarks.harness.report import Row, print_table
from optimum.intel.neural_compressor import INCModel

TOKENS, BATCH = 64, 16
RUINED = 0.9  # A token's cosine.


def _quantized(setting: str, name: str) -> Any:
    return INCModel.from_pretrained(name, quantization_config=QUANTIZATIONS[setting]())


LOADERS: dict[str, Callable[[str], Any]] = {
    **{setting: partial(_quantized, setting) for setting in ("int8", "int8 in every layer")},
    "Transformers, bfloat16": partial(AutoModel.from_pretrained, dtype=torch.bfloat16),
}


@torch.no_grad()
def outputs(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(batch).last_hidden_state.float() for batch in ids.split(BATCH)])


def cells(found: torch.Tensor, exact: torch.Tensor) -> Row:
    """Both are [texts, tokens, width]."""
    cosines = torch.cosine_similarity(found, exact, dim=-1)
    return {
        "Mean token": f"{cosines.mean():.4f}",
        "Worst token": f"{cosines.min():.3f}",
        f"Tokens under {RUINED}": f"{int((cosines < RUINED).sum())} of {cosines.numel():,}",
        "Worst mean of a text": f"{torch.cosine_similarity(found.mean(1), exact.mean(1)).min():.4f}",
    }


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("token_error")
    parser.add_argument("--model", required=True, help="an encoder")
    parser.add_argument("--text", type=existing_file, required=True, help="one paragraph a line")
    parser.add_argument("--texts", type=at_least(1), default=128, help="paragraphs to score")
    options = parser.parse(arguments)
    lines = options.text.read_text("utf-8").splitlines()
    rows = AutoTokenizer.from_pretrained(options.model)(lines, truncation=True, max_length=TOKENS).input_ids
    if len(rows := [row for row in rows if len(row) == TOKENS]) < options.texts:
        parser.error(f"{options.text} has only {len(rows)} lines of {TOKENS} tokens or more")
    ids = torch.tensor(rows[:: len(rows) // options.texts][: options.texts])
    exact = outputs(AutoModel.from_pretrained(options.model, dtype=torch.float32), ids)
    print_table({"Model": name} | cells(outputs(load(options.model), ids), exact) for name, load in LOADERS.items())


if __name__ == "__main__":
    main()
