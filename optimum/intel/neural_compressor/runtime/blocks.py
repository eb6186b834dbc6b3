"""Reads a block's features from the order in which it calls its parts. The probe then checks the reading."""

from typing import Any

from ..kernels.library import PANEL, Linear
from ..nn.tensor import MatrixTensor
from .parts import Parts, activation_code, is_norm, is_projection, require
from .structs import LANES, MAX_HEAD_SIZE, MAX_QUERIES, Layer, Mlp
from .trace import Call, Trace

# n is a norm, and B a branch: attention, then the MLP.
NORM_PLACES = {
    "nBnB": ("attention_norm", "mlp_norm"),
    "nBnnBn": ("attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm"),
}


def describe_block(block: Any, trace: Trace, parts: Parts, width: int) -> Layer:
    """Leaves `window` and `rotary` to the caller, since the model decides them."""
    modules = [call.module for call in trace.inside(block)]
    pattern = "".join("n" if is_norm(module) else "B" for module in modules)
    require(pattern in NORM_PLACES, "its blocks are not attention and an MLP, each after a norm")
    layer = Layer(residual_scale=getattr(block, "residual_multiplier", 1))
    for place, module in zip(NORM_PLACES[pattern], filter(is_norm, modules), strict=True):
        setattr(layer, place, parts.norm(module, width))
    attention, mlp = (module for module in modules if not is_norm(module))
    _describe_attention(layer, attention, trace.inside(attention), parts, width)
    calls = trace.inside(mlp)
    is_mixture = any(hasattr(call.module, "gate_up_proj") for call in calls)
    mlps = _describe_mixture(layer, calls, parts, width) if is_mixture else _describe_mlp(layer, calls, parts)
    for each in mlps:
        _check_mlp(each, mlps[0], width)
    layer.mlps, layer.experts = (Mlp * len(mlps))(*mlps), len(mlps)
    return layer


def _describe_attention(layer: Layer, attention: Any, calls: list[Call], parts: Parts, width: int) -> None:
    linears = [parts.linear(call.module) for call in calls if is_projection(call.module)]
    norms = [call.module for call in calls if is_norm(call.module)]
    size = getattr(attention, "head_dim", None)
    plain = len(linears) in (2, 4) and len(norms) in (0, 2) and len(linears) + len(norms) == len(calls)
    plain = plain and not list(attention.parameters(recurse=False)) and getattr(attention, "is_causal", True)
    require(plain and size, "its attention is not plain grouped-query attention")
    assert size
    *projections, out = linears
    heads = out.weight.inputs // size
    outputs = [projection.weight.outputs for projection in projections]
    key_heads = (sum(outputs) // size - heads) // 2
    sizes = [heads * size, key_heads * size, key_heads * size]
    fits = key_heads > 0 and heads % key_heads == 0 and outputs in (sizes, [sum(sizes)])
    fits = fits and (out.weight.inputs, out.weight.outputs) == (heads * size, width)
    require(fits and _take_same_rows(projections, width), "the shapes of its attention are unusual")
    _require_one_order(projections)
    require(
        size % LANES == 0 and size <= MAX_HEAD_SIZE, f"its head size is not a multiple of {LANES} up to {MAX_HEAD_SIZE}"
    )
    require(heads // key_heads <= MAX_QUERIES, f"more than {MAX_QUERIES} heads share their keys")

    layer.projections, layer.out = (Linear * 3)(*projections), out
    layer.heads, layer.key_heads, layer.head_size = heads, key_heads, size
    scale = getattr(attention, "scaling", None)
    layer.attention_scale = size**-0.5 if scale is None else scale
    layer.softcap = getattr(attention, "attn_logit_softcapping", None) or 0
    if norms:
        layer.query_norm, layer.key_norm = (parts.norm(norm, size) for norm in norms)


def _describe_mlp(layer: Layer, calls: list[Call], parts: Parts) -> list[Mlp]:
    linears = [parts.linear(call.module) for call in calls if is_projection(call.module)]
    others = [call.module for call in calls if not is_projection(call.module)]
    require(len(linears) in (2, 3) and len(others) == 1 and not list(others[0].parameters()), "its MLP is unusual")
    layer.activation, layer.chosen_experts = activation_code(others[0].forward), 1
    return [Mlp(*linears) if len(linears) == 3 else _two_layer_mlp(*linears)]


def _two_layer_mlp(first: Linear, down: Linear) -> Mlp:
    inner = down.weight.inputs
    if first.weight.outputs == inner:
        return Mlp(first, Linear(), down)
    require(inner % PANEL == 0, f"its joined gate and up layers are not a multiple of {PANEL} wide")
    return Mlp(first, first, down, inner // PANEL)


def _describe_mixture(layer: Layer, calls: list[Call], parts: Parts, width: int) -> list[Mlp]:
    reason = "its mixture of experts is not a softmax router and plain experts"
    require(len(calls) == 2 and len(calls[1].args) == 3, reason)
    router, experts = (call.module for call in calls)
    weights = dict(experts.named_parameters())
    require(set(weights) == {"gate_up_proj", "down_proj"} and hasattr(experts, "act_fn"), reason)
    require(all(isinstance(weight, MatrixTensor) for weight in weights.values()), "its experts are float")
    require(list(router.state_dict()) == ["weight"], reason)
    pairs = list(zip(weights["gate_up_proj"].matrices, weights["down_proj"].matrices, strict=True))
    layer.router = parts.vector(router.weight, len(pairs), width)
    chosen = calls[1].args[1]
    layer.chosen_experts = chosen.shape[-1]
    require(0 < layer.chosen_experts <= len(pairs), reason)
    layer.renormalize = getattr(router, "norm_topk_prob", True)
    layer.activation = activation_code(experts.act_fn.forward)
    return [_two_layer_mlp(parts.matrix(first), parts.matrix(down)) for first, down in pairs]


def _check_mlp(mlp: Mlp, first: Mlp, width: int) -> None:
    inner = first.down.weight.inputs
    expanding = [mlp.gate, mlp.up] if mlp.up.weight.data else [mlp.gate]
    fits = all(linear.weight.outputs == (2 * inner if mlp.up_panel else inner) for linear in expanding)
    fits = fits and mlp.down.weight.outputs == width and _take_same_rows([mlp.down, first.down], inner)
    require(fits and _take_same_rows([*expanding, first.gate], width), "the shapes of its MLP are unusual")
    _require_one_order(expanding)


def _require_one_order(linears: list[Linear]) -> None:
    require(
        len({each.order for each in linears}) == 1, "layers that read the same inputs take them in different orders"
    )


def _take_same_rows(linears: list[Linear], inputs: int) -> bool:
    """Layers that run fused read one copy of the rounded activations."""
    return all((each.weight.inputs, each.weight.group) == (inputs, linears[0].weight.group) for each in linears)
