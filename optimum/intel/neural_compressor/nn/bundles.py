"""Attention heads and MLP channels: units that several layers share, and that can be cut out of them together."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

HEADS, CHANNELS = "heads", "channels"
# What attention modules call their parts. A fused layer comes with how often it runs through the heads.
HEAD_SIZES = ("attention_head_size", "head_dim", "head_size", "key_value_proj_dim")
QUERIES, KEYS, VALUES = ([name, f"{name[0]}_lin", f"{name[0]}_proj", name[0]] for name in ("query", "key", "value"))
FUSED = {"c_attn": 3, "query_key_value": 1}
OUTPUTS = ("out_lin", "o_proj", "out_proj", "o", "c_proj", "dense")
# Attributes that shrink with the number of heads.
COUNTS = ("num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "num_kv_heads")
TOTALS = ("all_head_size", "split_size", "inner_dim", "embed_dim")


@dataclass(frozen=True)
class Layer:
    """A Linear, Conv1D or convolution, seen as a matrix [outputs, inputs]."""

    name: str
    module: Any

    @property
    def outputs(self) -> int:
        return self.module.weight.shape[isinstance(self.module, Conv1D)]

    @property
    def inputs(self) -> int:
        return self.module.weight.numel() // self.outputs

    def matrix(self, like_weight: torch.Tensor) -> torch.Tensor:
        """A convolution's input channels come last, so that patterns run along them."""
        return like_weight.T if isinstance(self.module, Conv1D) else like_weight.movedim(1, -1).flatten(1)

    def like_weight(self, matrix: torch.Tensor) -> torch.Tensor:
        outputs, inputs, *kernel = self.module.weight.shape
        return matrix.T if isinstance(self.module, Conv1D) else matrix.reshape(outputs, *kernel, inputs).movedim(-1, 1)

    def keep(self, outputs: Any = slice(None), inputs: Any = slice(None)) -> None:
        module = self.module
        matrix = self.matrix(module.weight.detach())[outputs][:, inputs]
        is_transposed = isinstance(module, Conv1D)
        module.weight = nn.Parameter((matrix.T if is_transposed else matrix).contiguous(), module.weight.requires_grad)
        if module.bias is not None:
            module.bias = nn.Parameter(module.bias.detach()[outputs], module.bias.requires_grad)
        vars(module).update(
            zip(("nf", "nx") if is_transposed else ("out_features", "in_features"), matrix.shape, strict=True)
        )


@dataclass(frozen=True)
class Bundle:
    """Each unit is some outputs of the producers, and some inputs of the consumer.

    Heads that share their keys and values are one unit.
    """

    kind: str
    units: int
    producers: tuple[tuple[Layer, int], ...]  # Each with the number of times that its outputs run through the units.
    consumer: Layer
    attention: Any = None

    @property
    def layers(self) -> list[Layer]:
        return [*(layer for layer, _ in self.producers), self.consumer]

    def keep(self, units: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Cuts out all others. Returns the outputs that are left of each producer, and the inputs of the consumer."""

        def indices(size: int, runs: int) -> torch.Tensor:
            return torch.arange(size, device="cpu").view(runs, self.units, -1)[:, units].flatten()

        outputs = {layer.name: indices(layer.outputs, runs) for layer, runs in self.producers}
        inputs = indices(self.consumer.inputs, 1)
        for layer, _ in self.producers:
            layer.keep(outputs=outputs[layer.name])
        self.consumer.keep(inputs=inputs)
        for name in (*COUNTS, *TOTALS):
            if type(value := getattr(self.attention, name, None)) is int:
                setattr(self.attention, name, value * len(units) // self.units)
        return outputs, inputs


def find_layers(model: Any) -> dict[str, Layer]:
    return {name: Layer(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)}


def find_bundles(model: Any) -> list[Bundle]:
    """Found by shapes and usual names, so whoever cuts them must check that the model still computes the same."""
    layers = find_layers(model)
    attentions = {name: module for name, module in model.named_modules() if head_size(module)}
    heads = [bundle for name, module in attentions.items() if (bundle := _heads(name, module, layers))]
    taken = {bundle.consumer.name for bundle in heads}
    others = [
        layer for name, layer in layers.items() if name not in taken and name.rpartition(".")[0] not in attentions
    ]
    return [*heads, *_channels(others, model.config)]


def head_size(module: nn.Module) -> int | None:
    return next((value for name in HEAD_SIZES if type(value := getattr(module, name, None)) is int), None)


def _heads(name: str, module: nn.Module, layers: dict[str, Layer]) -> Bundle | None:
    def child(names: Any) -> Any:
        return next((layers[f"{name}.{each}"] for each in names if f"{name}.{each}" in layers), None)

    size = head_size(module)
    consumer = child(OUTPUTS) or layers.get(f"{name.rpartition('.')[0]}.output.dense")  # BERT's is next door.
    if not (size and consumer):
        return None
    query, key, value, fused = map(child, (QUERIES, KEYS, VALUES, FUSED))
    if query and key and value and query.outputs == consumer.inputs and key.outputs == value.outputs:
        return Bundle(HEADS, key.outputs // size, ((query, 1), (key, 1), (value, 1)), consumer, module)
    if fused and fused.outputs == 3 * consumer.inputs:
        return Bundle(HEADS, consumer.inputs // size, ((fused, FUSED[fused.name.split(".")[-1]]),), consumer, module)
    return None


def _channels(layers: list[Layer], config: Any) -> Iterator[Bundle]:
    """An MLP is two or three layers of one block: one leads back to the hidden size, and the others away from it."""
    blocks: dict[str, list[Layer]] = {}
    for layer in layers:
        parts = layer.name.split(".")
        if numbers := [index for index, part in enumerate(parts) if part.isdigit()]:
            blocks.setdefault(".".join(parts[: numbers[-1] + 1]), []).append(layer)
    hidden = getattr(config.get_text_config(), "hidden_size", None)
    for block in blocks.values():
        consumers = [layer for layer in block if layer.outputs == hidden]
        # In an MLP as wide as the hidden size, only the order tells them apart.
        if consumer := next(
            (layer for layer in consumers if layer.inputs != hidden), consumers[-1] if consumers else None
        ):
            width = consumer.inputs
            producers = [
                (layer, layer.outputs // width)
                for layer in block
                if layer is not consumer and layer.inputs == hidden and layer.outputs in (width, 2 * width)
            ]
            if 1 <= sum(runs for _, runs in producers) <= 2:
                yield Bundle(CHANNELS, width, tuple(producers), consumer)
