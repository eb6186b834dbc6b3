"""Reads an encoder block's features from one run of its own code, and checks every step between its layers.

In that run each linear layer answers with made-up values, so the check is exact, whatever the weights and rounding.
"""

import inspect
import threading
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...kernels.library import Projection
from ..parts import ACTIVATIONS, Parts, is_projection, require
from ..structs import LANES, MAX_HEAD_SIZE, EncoderLayer
from ..trace import TOKENS

# n is a norm, and p a linear layer. The first one or three make the queries, keys and values.
NORMS_FIRST = {"nppppnpp": True, "nppnpp": True, "ppppnppn": False, "ppnppn": False}
# Of the made-up inputs of the activation: wide enough to show any clipping.
ACTIVATION_REACH = 30


@dataclass
class Step:
    name: str
    module: Any
    input: torch.Tensor
    output: torch.Tensor


def describe_block(block: Any, parts: Parts) -> tuple[EncoderLayer, bool]:
    """The block, and whether it returns a tuple."""
    leaves = {name: module for name, module in block.named_modules() if list(module.parameters(recurse=False))}
    norms = [module for module in leaves.values() if type(module).forward is nn.LayerNorm.forward]
    plain = len(norms) == 2 and all(module in norms or is_projection(module) for module in leaves.values())
    require(plain, "its blocks are not attention and a plain MLP, with two layer norms")
    projections = {module: parts.projection(module) for module in leaves.values() if module not in norms}
    width = len(norms[0].weight)
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(2, TOKENS, width, generator=generator).to(norms[0].weight.dtype)
    mask = None
    if "attention_mask" in inspect.signature(block.forward).parameters:
        mask = hidden.new_zeros(2, 1, TOKENS, TOKENS)
        mask[1, ..., -2:] = torch.finfo(mask.dtype).min
    steps, result = _run(block, leaves, hidden, mask, generator)
    pattern = "".join("n" if step.module in norms else "p" for step in steps)
    require(pattern in NORMS_FIRST and len(steps) == len(leaves), "its blocks are not attention, then a plain MLP")

    first, second = (step for step in steps if step.module in norms)
    *heads, out, up, down = (step for step in steps if step.module not in norms)
    heads.sort(key=lambda step: "qkv".find(step.name.rpartition(".")[2][0]))
    layer = EncoderLayer(parts.norm(first.module, width), parts.norm(second.module, width))
    layer.projections = (Projection * 3)(*(projections[step.module] for step in heads))
    layer.out, layer.up, layer.down = (projections[step.module] for step in (out, up, down))
    layer.norms_first = NORMS_FIRST[pattern]
    matrices = [step.module.weight.matrices[0] for step in heads]
    ways = [(type(matrix), matrix.rounding, matrix.struct.group, matrix.input_scales) for matrix in matrices]
    layer.rounds_alike = all(way == ways[0] for way in ways)

    attention = block.get_submodule(heads[0].name.rpartition(".")[0])
    _check(_attended(layer, attention, heads, mask), out.input, "attention")
    errors = [(known(up.output.float()) - down.input).abs().max() for known in ACTIVATIONS]  # type: ignore[operator]
    layer.activation = errors.index(min(errors))
    _check(ACTIVATIONS[layer.activation](up.output), down.input, "activation")  # type: ignore[operator]
    middle = hidden + out.output
    if layer.norms_first:
        links = [(hidden, first.input), (middle, second.input), (second.output, up.input)]
        links += [(first.output, step.input) for step in heads]
        end = middle + down.output
    else:
        links = [(middle, first.input), (first.output, up.input), (first.output + down.output, second.input)]
        links += [(hidden, step.input) for step in heads]
        end = second.output
    for ours, theirs in [*links, (end, result[0] if isinstance(result, tuple) else result)]:
        _check(ours, theirs, "block")
    require(out.output.shape == down.output.shape == hidden.shape, "the shapes of its blocks are unusual")
    return layer, isinstance(result, tuple)


def _run(
    block: Any, leaves: dict[str, Any], hidden: torch.Tensor, mask: torch.Tensor | None, generator: torch.Generator
) -> tuple[list[Step], Any]:
    steps: list[Step] = []
    names, thread = {module: name for name, module in leaves.items()}, threading.get_ident()

    def answer(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        if threading.get_ident() != thread:
            return output
        if is_projection(module):
            output = torch.randn(output.shape, generator=generator).to(output.dtype)
            if sum(is_projection(step.module) for step in steps) == len(leaves) - 4:
                output *= torch.linspace(1, ACTIVATION_REACH / 2, output.shape[-1]).to(output.dtype)
        steps.append(Step(names[module], module, args[0].clone(), output))
        return output.clone()

    hooks = [module.register_forward_hook(answer) for module in names]
    try:
        return steps, block.forward(hidden.clone(), **({} if mask is None else {"attention_mask": mask}))
    finally:
        for hook in hooks:
            hook.remove()


def _attended(layer: EncoderLayer, attention: Any, heads: list[Step], mask: torch.Tensor | None) -> torch.Tensor:
    """Fills in the layer's heads, and returns what they make of the steps' outputs."""
    size = getattr(attention, "head_dim", None) or getattr(attention, "attention_head_size", 0)
    joined = torch.cat([step.output for step in heads], dim=-1)
    usable = size and size % LANES == 0 and size <= MAX_HEAD_SIZE and joined.shape[-1] % (3 * size) == 0
    require(usable, f"its head size is not a multiple of {LANES} up to {MAX_HEAD_SIZE}")
    scale = getattr(attention, "scaling", None) or getattr(attention, "scale", None) or size**-0.5
    layer.heads, layer.head_size, layer.attention_scale = joined.shape[-1] // (3 * size), size, scale
    queries, keys, values = joined.unflatten(-1, (3, -1, size)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale).transpose(1, 2).flatten(2)


def _check(ours: torch.Tensor, theirs: torch.Tensor, part: str) -> None:
    noise = max(1e-5, 4 * torch.finfo(theirs.dtype).eps)
    same = ours.shape == theirs.shape and (ours - theirs).float().norm() <= noise * theirs.float().norm()
    require(same, f"its {part} computes something that the native one does not")
