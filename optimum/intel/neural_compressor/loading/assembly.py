"""Building a Transformers model around weights that we have read ourselves."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..model_files import Source, find_file
from ..nn.layers import find_holder, install

# Given config, state_dict and generation_config, it makes the model, and refuses missing weights.
Build = Callable[..., Any]


def build_with_blanks(
    name: str,
    config: Any,
    floats: dict[str, torch.Tensor],
    shapes: Mapping[str, Sequence[int]],
    build: Build,
    hub_options: dict[str, Any],
) -> Any:
    """The weights of `shapes` are left for the caller to install."""
    # They take no memory, and one that is never replaced can't pass for a weight.
    blanks = {key: torch.tensor(torch.nan).expand(*shape) for key, shape in shapes.items()}
    generation_config = _generation_config(name, config, hub_options)
    # Transformers would warn that a head differs from its embedding.
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(quiet := lambda record: "tied weights mapping" not in record.getMessage())
    try:
        model = build(config=config, state_dict=floats | blanks, generation_config=generation_config)
    finally:
        logger.removeFilter(quiet)
    model.name_or_path = model.config.name_or_path = name
    Source.given(name, hub_options).remember(model)
    return model


def settle_ties(model: Any) -> None:
    """Tied weights were stored apart. Copies of a table become one again, but a head was rounded in its own way."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tables: dict[str, list[str]] = {}
    for name, source in ties.items():
        if all(isinstance(find_holder(model, each)[0], nn.Embedding) for each in (name, source)):
            tables.setdefault(source, [source]).append(name)
    for names in tables.values():  # The source itself is never looked up.
        install(model.get_parameter(names[1]).detach(), [find_holder(model, name) for name in names])
    kept = {name: source for name, source in ties.items() if model.get_parameter(name) is model.get_parameter(source)}
    if kept != ties:  # Or a later `tie_weights`, or loading what is saved, would replace the head.
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = kept if kept == ties else {}


def _generation_config(name: str, config: Any, hub_options: dict[str, Any]) -> Any:
    if path := find_file(name, GENERATION_CONFIG_NAME, **hub_options):
        return GenerationConfig.from_pretrained(path.parent)
    path = find_file(name, CONFIG_NAME, **hub_options)
    return GenerationConfig.from_model_config(json.loads(path.read_bytes()) if path else config)
