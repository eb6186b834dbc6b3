"""Merging adapters into packed weights. peft's own code does the arithmetic, on a float copy of one layer at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from ...checkpoint.writer import describe_model
from ...nn.layers import find_holder, install, parameters_with_names
from ...nn.tensor import MatrixTensor
from ...notices import say_once
from ...weight import BITS
from .packing import as_float, bits_of, is_same, packed_parameters, put_back, repacked

USUAL_BITS = 8
UNMERGED = "_packed_before_merging"

merge_bits: ContextVar[int | None] = ContextVar("merge_bits", default=None)


def merge_layer(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    module, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if not isinstance(packed := getattr(module, name, None), MatrixTensor):
        return stock(layer, *args, **kwargs)
    before, merged = list(layer.merged_adapters), None
    try:
        install(as_float(packed), [(module, name)])
        with torch.no_grad():
            stock(layer, *args, **kwargs)
        if layer.merged_adapters != before:
            merged = repacked(packed, getattr(module, name), merge_bits.get() or USUAL_BITS)
    finally:
        if merged is None:
            layer.merged_adapters[:] = before
            put_back(packed, module, name)
    if merged is not None:
        install(merged, [(module, name)])
        vars(layer).setdefault(UNMERGED, packed)
        if merge_bits.get() is None and bits_of(packed) < USUAL_BITS:
            say_once(
                f"merged layers have {USUAL_BITS} bits, to keep all that the adapter learnt, so they are larger "
                "and slower. For fewer, use merge_and_unload(bits=4)."
            )


def unmerge_layer(stock: Callable[..., None], layer: Any) -> None:
    """The weight comes back exactly. peft takes back the rest, such as the bias."""
    module, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if UNMERGED not in vars(layer) or not isinstance(merged := getattr(module, name), MatrixTensor):
        return stock(layer)
    install(as_float(merged), [(module, name)])
    try:
        with torch.no_grad():
            stock(layer)
    finally:
        put_back(vars(layer).pop(UNMERGED), module, name)


def merge_adapter(stock: Callable[..., None], tuner: Any, *args: Any, bits: int | None = None, **kwargs: Any) -> None:
    with _merging(tuner, bits):
        stock(tuner, *args, **kwargs)


def merge_and_unload(stock: Callable[..., Any], tuner: Any, *args: Any, bits: int | None = None, **kwargs: Any) -> Any:
    if not packed_parameters(tuner.model):
        with _merging(tuner, bits):
            return stock(tuner, *args, **kwargs)
    copies = dict(_trained_copies(tuner.model))
    with _merging(tuner, bits):
        model = stock(tuner, *args, **kwargs)
        for parameter, names in parameters_with_names(model):
            if parameter in copies:
                install(
                    repacked(copies[parameter], parameter, bits or USUAL_BITS), [find_holder(model, n) for n in names]
                )
    return _unloaded(model, is_merged=True)


def unload(stock: Callable[..., Any], tuner: Any) -> Any:
    if not packed_parameters(tuner.model):
        return stock(tuner)
    is_merged = any(UNMERGED in vars(module) for module in tuner.model.modules())
    return _unloaded(stock(tuner), is_merged)


@contextmanager
def _merging(tuner: Any, bits: int | None) -> Iterator[None]:
    if bits is not None and (type(bits) is not int or bits not in BITS):
        raise ValueError(f"bits={bits!r} is not supported: use 2, 3, 4, 5, 6 or 8.")
    if not packed_parameters(tuner.model):
        if bits is not None:
            raise ValueError("bits would have no effect: the model is not quantized by optimum-inc.")
    elif any(getattr(config, "layer_replication", None) for config in tuner.peft_config.values()):
        raise ValueError("An adapter with layer_replication can't be merged into a quantized model.")
    else:
        _check_finite(tuner.model)
    token = merge_bits.set(bits)
    try:
        yield
    finally:
        merge_bits.reset(token)


def _check_finite(model: Any) -> None:
    """Before the first layer is merged."""
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, MatrixTensor) and not parameter.isfinite().all():
            raise ValueError(f"The adapter can't be merged: {name} holds NaN or infinity.")


def _trained_copies(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each float weight of `modules_to_save`, with the packed one that it began as."""
    for wrapper in model.modules():
        if "original_module" in wrapper._modules:
            for copy in wrapper._modules.get("modules_to_save", {}).values():
                own = dict(copy.named_parameters(remove_duplicate=False))
                yield from ((own[name], packed) for name, packed in packed_parameters(wrapper.original_module))


def _unloaded(model: Any, is_merged: bool) -> Any:
    """Leaves a model as loading would have made it, so that it takes the native path and saves."""
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):  # From gradient checkpointing.
                del module._forward_hooks[key]
    if is_merged and hasattr(model, "quantization_report"):
        _untie_what_differs(model)
        _describe_again(model)
    return model.eval()


def _untie_what_differs(model: Any) -> None:
    """An adapter on one of several tied layers changes that one alone. A config ties all of them or none."""
    ties = model.all_tied_weights_keys
    if not ties:
        return
    is_tied = all(is_same(model.get_parameter(name), model.get_parameter(source)) for name, source in ties.items())
    for module in model.modules():
        if "all_tied_weights_keys" in vars(module):
            if hasattr(module.config, "tie_word_embeddings"):
                module.config.tie_word_embeddings = is_tied
            if not is_tied:
                module.all_tied_weights_keys = {}
    for name, source in ties.items():
        if is_tied:
            put_back(model.get_parameter(source), *find_holder(model, name))
        else:
            install(model.get_parameter(name).detach().clone(), [find_holder(model, name)])


def _describe_again(model: Any) -> None:
    quantizer, report = model.hf_quantizer, model.quantization_report
    model.config.quantization_config.description = describe_model(model, model.quantization_config.to_dict())
    # An error against float was measured before the model learnt something else.
    quantizer.notes = {"merged_adapters": (quantizer.notes or {}).get("merged_adapters", 0) + 1}
    if report:
        schemes = {name.removesuffix(".weight"): weight.matrices[0].scheme for name, weight in packed_parameters(model)}
        layers = [
            replace(row, scheme=str(scheme), note="merged with an adapter")
            if (scheme := schemes.get(row.name)) and not row.scheme.startswith(f"{scheme.bits} bits")
            else row
            for row in report.layers
        ]
        model.quantization_report = replace(report, layers=layers)
