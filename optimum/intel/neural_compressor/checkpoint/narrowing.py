"""Models with heads or channels cut out: saying their widths in config.json, and building them so.

Transformers alone builds the full widths, finds that the stored tensors have other shapes, and raises.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from ..nn.bundles import CHANNELS, HEADS, Bundle, find_bundles

# Its value gives the number of heads or channels, by the name in the base model of the layer that takes them in.
WIDTHS_KEY = "optimum_inc_widths"
MLP_WIDTHS = ("intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim")


def describe_widths(model: Any) -> None:
    """Makes `model.config` describe the model as it is now: in the architecture's own terms, where those can."""
    config, bundles = model.config, find_bundles(model.base_model)
    vars(config).pop(WIDTHS_KEY, None)
    built = _shapes_from(model, {})
    for kind in (CHANNELS, HEADS):
        of_kind = [bundle for bundle in bundles if bundle.kind == kind]
        wanted = built | {layer.name: (layer.outputs, layer.inputs) for bundle in of_kind for layer in bundle.layers}
        for changes in _plain_descriptions(config, of_kind) if wanted != built else ():
            try:
                is_same = _shapes_from(model, changes) == wanted
            except Exception:  # Each architecture refuses sizes in its own way.
                continue
            if is_same:
                config.update(changes)
                built = wanted
                break
    if widths := {b.consumer.name: b.units for b in bundles if b.consumer.inputs != built[b.consumer.name][1]}:
        setattr(config, WIDTHS_KEY, widths)


def narrow(model: Any) -> None:
    """Gives a model that was just built the widths of its config."""
    widths = getattr(model.config, WIDTHS_KEY)
    if not isinstance(widths, dict):
        raise ValueError(f"config.json is damaged: {WIDTHS_KEY} must give a width for each of some layers.")
    for bundle in find_bundles(model.base_model):
        units = widths.get(bundle.consumer.name, bundle.units)
        if type(units) is not int or not 1 <= units <= bundle.units:
            raise ValueError(
                f"config.json is damaged: {WIDTHS_KEY} gives {bundle.consumer.name} {units!r} {bundle.kind}, "
                f"and it can have 1 to {bundle.units}."
            )
        if units < bundle.units:
            bundle.keep(torch.arange(units, device="cpu"))


def register() -> None:
    """Every model ends its constructor with `post_init`, so every way of loading gets the right shapes."""
    stock_post_init = PreTrainedModel.post_init

    @functools.wraps(stock_post_init)
    def post_init(self: Any) -> None:
        if hasattr(self.config, WIDTHS_KEY):
            narrow(self)
        stock_post_init(self)

    PreTrainedModel.post_init = post_init


def _plain_descriptions(config: Any, bundles: list[Bundle]) -> Iterator[dict[str, int]]:
    first = bundles[0]
    if first.kind == CHANNELS:
        yield {name: first.units for name in MLP_WIDTHS if hasattr(config, name)}
    elif size := getattr(first.attention, "head_dim", None):
        heads = {"num_attention_heads": first.consumer.inputs // size, "head_dim": size}
        yield heads | ({"num_key_value_heads": first.units} if hasattr(config, "num_key_value_heads") else {})


def _shapes_from(model: Any, changes: dict[str, int]) -> dict[str, tuple[int, int]]:
    """Of the bundles' layers, in the model that would be loaded if the config had these changes."""
    config = copy.deepcopy(model.config)
    config.update(changes)
    with torch.device("meta"):
        built = type(model)(type(config).from_dict(config.to_dict()))
    layers = (layer for bundle in find_bundles(built.base_model) for layer in bundle.layers)
    return {layer.name: (layer.outputs, layer.inputs) for layer in layers}
