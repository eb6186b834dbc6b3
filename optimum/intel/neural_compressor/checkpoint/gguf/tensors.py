"""A model's parameters, one at a time, with llama.cpp's names and conventions."""

import functools
from collections.abc import Iterator
from typing import Any

import gguf
import torch

from ...kernels.matrix import PackedMatrix
from ...nn.tensor import MatrixTensor
from ...weight import QuantizedWeight, is_finite
from .families import Family, head_size
from .rotary import paired_rows

HEAD = "lm_head.weight"
_name_map = functools.cache(gguf.get_tensor_name_map)


def gguf_name(family: Family, config: Any, name: str) -> str:
    """Of a module or parameter of a causal language model."""
    names = _name_map(family.architecture, config.num_hidden_layers)
    if (found := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
        raise ValueError(f"llama.cpp's {family.name} has no place for {name}")
    return found


def parameters_of(model: Any, family: Family) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of the language model that the file needs, under the names that a text-only model gives them."""
    for name, parameter in model.get_decoder().named_parameters(prefix="model"):
        *_, layer, kind = name.split(".")
        if kind != "bias" or layer in family.biased:
            yield name, parameter
        elif parameter.any():
            raise ValueError(f"llama.cpp's {family.name} has no place for {name}")
    head = model.get_output_embeddings()
    if getattr(head, "bias", None) is not None and head.bias.any():
        raise ValueError(f"llama.cpp's {family.name} has no place for the head's bias")
    if head.weight is not model.get_input_embeddings().weight:
        if not family.has_own_head:
            raise ValueError(f"llama.cpp's {family.name} has no place for a head that is not the embedding")
        yield HEAD, head.weight


def row_order(family: Family, config: Any, name: str, rows: int) -> torch.Tensor | slice:
    """The parameter's rows, as the file has them."""
    is_rotated = family.pairs_rotary_rows and name.split(".")[-2] in ("q_proj", "k_proj")
    return paired_rows(rows, head_size(config)) if is_rotated else slice(None)


def added_value(family: Family, name: str) -> int:
    """Gemma's norms multiply by 1 + weight, and llama.cpp's by the weight."""
    return int(family.norms_add_one and name.endswith("norm.weight"))


def as_llama_cpp_takes(name: str, parameter: Any, family: Family, config: Any) -> torch.Tensor | QuantizedWeight:
    order = row_order(family, config, name, len(parameter))
    if isinstance(parameter, MatrixTensor):
        (matrix,) = parameter.matrices
        assert isinstance(matrix, PackedMatrix)
        return matrix.unpack().select(order)
    values = parameter.detach()[order]
    if not is_finite(values):
        raise ValueError("it holds NaN or infinity")
    return values.float() + added if (added := added_value(family, name)) else values
