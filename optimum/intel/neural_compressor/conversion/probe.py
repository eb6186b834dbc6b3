"""Running the model once, to see what its own code does with each weight."""

from typing import Any

import torch

from .sites import Site, WatchedMatrix

PROBE_TOKENS = 8


def reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def run(model: Any, ids: torch.Tensor) -> None:
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.can_generate() or getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    model(**inputs)


def watch(site: Site) -> list[WatchedMatrix]:
    matrices = [WatchedMatrix(values) for values in site.floats()]
    site.hold(matrices, torch.float32)
    return matrices


def probe(model: Any, sites: list[Site]) -> None:
    """Corrects which side of fused experts is the input, and marks weights that would be dequantized at each step."""
    if not reads_text(model):
        return
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.arange(3, 3 + PROBE_TOKENS)[None] % vocabulary
    if (end := getattr(model.config, "eos_token_id", None)) in range(vocabulary):
        ids[0, -1] = end  # Some classifiers read their answer there.

    def other_uses() -> dict[Site, str]:
        watched = {site: watch(site) for site in sites}
        run(model, ids)
        return {site: matrix.other_use for site in sites for matrix in watched[site] if matrix.other_use}

    uses = other_uses()
    if flipped := [site for site in uses if site.stacked]:
        for site in flipped:
            site.transposed = not site.transposed
        uses = other_uses()
    for site, operation in uses.items():
        site.why_float = f"the model's code reads it with {operation}"
