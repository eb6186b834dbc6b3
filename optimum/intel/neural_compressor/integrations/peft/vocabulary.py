"""Adding tokens to a quantized model, as fine-tuning for a chat format does."""

from typing import Any

from ...nn.layers import install, parameters_with_names
from ...nn.tensor import MatrixTensor
from .packing import as_float, put_back, repacked


def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Transformers' own, on float copies. The rows that stay keep their codes."""
    old = [getattr(layer, "weight", None) for layer in _tables(model)]
    sharers = [
        (weight, [model.get_submodule(name.removesuffix(".weight")) for name in names])
        for weight, names in parameters_with_names(model)
        if isinstance(weight, MatrixTensor) and any(weight is each for each in old)
    ]
    try:
        for weight, layers in sharers:
            install(as_float(weight), [(layer, "weight") for layer in layers])
        type(model).resize_token_embeddings(model, *args, **kwargs)
    except BaseException:
        for weight, layers in sharers:
            for layer in layers:
                put_back(weight, layer, "weight")
        raise
    for packed, table in zip(old, _tables(model), strict=True):
        if isinstance(packed, MatrixTensor) and not isinstance(values := table.weight, MatrixTensor):
            holders = [(layer, "weight") for layer in model.modules() if layer._parameters.get("weight") is values]
            install(repacked(packed, values), holders)
    return model.get_input_embeddings()


def _tables(model: Any) -> list[Any]:
    return [model.get_input_embeddings(), model.get_output_embeddings()]
