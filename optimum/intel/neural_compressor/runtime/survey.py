"""Which parts of a model are native, and why not."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .scope import SWITCH, is_switched_on
from .stand_ins import BlockForward, ModelForward

NOT_REACHED = "no made-up input reaches them"


@contextmanager
def block_outcomes(model: nn.Module) -> Iterator[dict[nn.Module, str | None]]:
    """For each block that is called meanwhile: None if it was always native, or else why not. No notice is given."""
    outcomes: dict[nn.Module, str | None] = {}
    forwards = [each for module in model.modules() if isinstance(each := vars(module).get("forward"), ModelForward)]
    for forward in forwards:
        forward.outcomes = outcomes
    try:
        yield outcomes
    finally:
        for forward in forwards:
            forward.outcomes = None


def _made_up_inputs(model: Any) -> dict[str, torch.Tensor]:
    config, name, ids = model.config, model.main_input_name, torch.arange(3, 11)[None]
    if name == "pixel_values":
        size = config.image_size
        main = torch.zeros(1, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    elif name == "input_features":
        main = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    else:
        main = torch.zeros(1, 4000) if name == "input_values" else ids
    inputs = {name: main.to(model.dtype) if main.is_floating_point() else main}
    return inputs | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


@torch.no_grad()
def describe(model: nn.Module) -> dict[str, str]:
    """A sentence for each list of blocks, by its name. It runs the model, and its parts, on made-up inputs."""
    if not is_switched_on():
        return {"blocks": f"none is native, because {SWITCH} is 0 or this CPU has no vector kernels"}
    stacks = {
        name: list(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and any(isinstance(each.forward, BlockForward) for each in module)
    }
    with block_outcomes(model) as outcomes:
        for part in (module for module in model.modules() if isinstance(module, PreTrainedModel)):
            if any(isinstance(each.forward, BlockForward) and each not in outcomes for each in part.modules()):
                with suppress(Exception):  # Its parts may still take such an input.
                    part(**_made_up_inputs(part))
    lines = {}
    for name, blocks in stacks.items():
        counts = Counter(outcomes.get(block, NOT_REACHED) for block in blocks)
        parts = [f"{counts.pop(None, 0)} of {len(blocks)} blocks are native"]
        parts += [f"{counts.pop(NOT_REACHED)} are untried, because {NOT_REACHED}"] if NOT_REACHED in counts else []
        lines[name] = "; ".join(parts + [f"{count} are not, because {reason}" for reason, count in counts.items()])
    return lines or {"blocks": "none is native, because it has no list of quantized Transformer blocks"}
