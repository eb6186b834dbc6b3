"""Models with heads or channels cut out: saying their widths in config.json, and building them so.

Transformers alone builds the full widths, finds that the stored tensors have other shapes, and raises.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..nn.bundles import CHANNELS, HEADS, Bundle, find_bundles, find_layers, head_size

# Its value gives the number of heads or channels, by the name in the base model of the layer that takes them in.
WIDTHS_KEY = "optimum_inc_widths"
MLP_WIDTHS = ("intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim")


def describe_widths(model: Any) -> bool:
    """Makes `model.config` describe the model as it is now: in the architecture's own terms, where those can.

    Returns whether the config then builds a model of the same shapes.
    """
    config, actual = model.config, _shapes(model.base_model)
    vars(config).pop(WIDTHS_KEY, None)

    def units_now(bundle: Bundle) -> int:
        return bundle.units * actual[bundle.consumer.name][1] // bundle.consumer.inputs

    built = _build(model, {})
    for kind in (CHANNELS, HEADS):
        bundles = [bundle for bundle in find_bundles(built) if bundle.kind == kind]
        wanted = _shapes(built) | {layer.name: actual[layer.name] for bundle in bundles for layer in bundle.layers}
        if wanted != _shapes(built):
            changes = _in_plain_terms(config, bundles[0], units_now(bundles[0]))
            with suppress(Exception):  # Each architecture refuses sizes in its own way.
                if _shapes(candidate := _build(model, changes)) == wanted:
                    config.update(changes)
                    built = candidate
    if widths := {each.consumer.name: units_now(each) for each in find_bundles(built) if units_now(each) < each.units}:
        setattr(config, WIDTHS_KEY, widths)
    return _shapes(_build(model, {})) == actual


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


def post_init(stock: Callable[[Any], None], model: Any) -> None:
    """Every model ends its constructor with it, so every way of loading gets the right shapes."""
    if hasattr(model.config, WIDTHS_KEY):
        narrow(model)
    stock(model)


def _in_plain_terms(config: Any, bundle: Bundle, units: int) -> dict[str, int]:
    """What the config would say if every layer had so many units."""
    if bundle.kind == CHANNELS:
        return {name: units for name in MLP_WIDTHS if hasattr(config, name)}
    size = head_size(bundle.attention) or 1
    heads = {"num_attention_heads": bundle.consumer.inputs // size * units // bundle.units, "head_dim": size}
    return heads | ({"num_key_value_heads": units} if hasattr(config, "num_key_value_heads") else {})


def _build(model: Any, changes: dict[str, int]) -> Any:
    """The base model that would be loaded if the config had these changes, without weights."""
    config = copy.deepcopy(model.config)
    config.update(changes)
    with torch.device("meta"):
        return type(model)(type(config).from_dict(config.to_dict())).base_model


def _shapes(model: Any) -> dict[str, tuple[int, int]]:
    return {name: (layer.outputs, layer.inputs) for name, layer in find_layers(model).items()}
