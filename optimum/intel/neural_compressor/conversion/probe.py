"""Running the model once, to see what its own code does with each weight."""

from functools import partial
from typing import Any

import torch

from ..text.tokenizer import context_length
from .sites import Site
from .watched import WatchedMatrix

PROBE_TOKENS = 32
COMMON_TOKENS = 5000
# The KL that int8 activations may add in the head alone.
HEAD_TOLERANCE = 0.005


def reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def run(model: Any, ids: torch.Tensor) -> Any:
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.can_generate() or getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    return model(**inputs)


def probe_ids(model: Any) -> torch.Tensor:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = min(PROBE_TOKENS, (context_length(model) or PROBE_TOKENS + 2) - 2)
    ids = torch.randint(
        min(3, vocabulary - 1), min(vocabulary, COMMON_TOKENS), (1, tokens), generator=torch.Generator().manual_seed(0)
    )
    if isinstance(end := getattr(model.config, "eos_token_id", None), int) and 0 <= end < vocabulary:
        ids[0, -1] = end  # Some classifiers read their answer there.
    return ids


def probe(model: Any, sites: list[Site]) -> None:
    """Corrects which side of fused experts is the input, and marks weights that would be dequantized at each step."""
    if not reads_text(model):
        return
    last: tuple[Site, torch.Tensor] | None = None

    def note(site: Site, matrix: WatchedMatrix, x: torch.Tensor) -> None:
        nonlocal last
        if last and last[1] is x and last[0] is not site:
            site.leader = last[0]
        else:
            last = site, x
        if site.is_head and model.can_generate():
            _check_head(site, matrix, x)

    def other_uses() -> dict[Site, str]:
        for site in sites:
            for matrix in site.watch():
                matrix.on_input = partial(note, site)
        run(model, probe_ids(model))
        return {site: matrix.other_use for site in sites for matrix in site.watched if matrix.other_use}

    uses = other_uses()
    if flipped := [site for site in uses if site.stacked]:
        for site in flipped:
            site.transposed = not site.transposed
        uses = other_uses()
    for site, operation in uses.items():
        site.why_float = f"the model's code reads it with {operation}"


def _check_head(site: Site, matrix: WatchedMatrix, x: torch.Tensor) -> None:
    """Some models, GPT-2 among them, end in a few inputs hundreds of times the rest, which magnify any rounding."""
    x = x.reshape(-1, matrix.inputs)
    blocks = x.split(64, dim=1)
    steps = [block.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for block in blocks]
    rounded = torch.cat([(block / step).round() * step for block, step in zip(blocks, steps, strict=True)], dim=1)
    exact, rough = matrix.product(torch.cat([x, rounded])).log_softmax(1).chunk(2)
    if (exact.exp() * (exact - rough)).sum(1).mean() > HEAD_TOLERANCE:
        site.outlying_inputs = x
