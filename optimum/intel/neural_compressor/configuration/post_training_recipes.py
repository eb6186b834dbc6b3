"""The `recipes` of a `PostTrainingQuantConfig`, and what its weight-only approach stands for."""

import re
from collections.abc import Mapping
from typing import Any

from .int8_recipe import DEFAULT_ALPHAS
from .op_rules import TYPES, OpRule
from .recipe import FLOAT_BITS, REGEX_PREFIX, Method
from .values import read_flag, read_rate, read_share
from .weight_only import INCWeightQuantizationConfig

# These switches of graph rewriting were on by default. Anything else is off unless it is given a value.
ON_BY_DEFAULT = (
    "gemm_to_matmul",
    "first_conv_or_matmul_quantization",
    "last_conv_or_matmul_quantization",
    "pre_post_process_quantization",
)
OFF_BY_DEFAULT = (
    *("smooth_quant", "smooth_quant_args", "layer_wise_quant", "layer_wise_quant_args"),
    *("rtn_args", "awq_args", "gptq_args", "teq_args", "autoround_args", "fast_bias_correction", "weight_correction"),
    *("graph_optimization_level", "add_qdq_pair_to_weight", "optypes_to_exclude_output_quant", "dedicated_qdq_pair"),
)
# Each method's arguments, with our names for them. None: either value asks for what happens anyway.
METHOD_ARGUMENTS: dict[Method, dict[str, str | None]] = {
    Method.RTN: {"enable_mse_search": "use_mse_search", "enable_full_range": None},
    Method.GPTQ: {
        "percdamp": "damp_percent",
        "act_order": "desc_act",
        "actorder": "desc_act",
        "nsamples": "num_samples",
        "pad_max_length": "seq_len",
        "use_max_length": None,
        "block_size": "block_size",
        "static_groups": "static_groups",
        "true_sequential": "true_sequential",
    },
    Method.AWQ: {"enable_auto_scale": "auto_scale", "enable_mse_search": "auto_clip", "folding": None},
    Method.TEQ: {"folding": None},
    Method.AUTOROUND: {
        "n_samples": "num_samples",
        "seqlen": "seq_len",
        **{name: name for name in ("iters", "lr", "minmax_lr", "gradient_accumulate_steps", "batch_size", "seed")},
    },
}
THEIR_SCHEME: dict[str, Any] = {"bits": 4, "group_size": 32, "sym": True}


def read_alphas(recipes: Mapping[str, Any]) -> tuple[float, ...] | None:
    """SmoothQuant's candidates; none if it is switched off, and None if the recipes don't say."""
    _refuse_others(recipes, ("smooth_quant", "smooth_quant_args"), "int8")
    arguments = _arguments(recipes, "smooth_quant_args", ("alpha", "auto_alpha_args", "folding"))
    if not read_flag("smooth_quant", recipes.get("smooth_quant")):
        if arguments and recipes.get("smooth_quant") is None:
            raise ValueError("smooth_quant_args would have no effect: add 'smooth_quant': True to recipes.")
        return None if recipes.get("smooth_quant") is None else ()
    alpha = arguments.get("alpha", 0.5)
    grid = _arguments(arguments, "auto_alpha_args", ("alpha_min", "alpha_max", "alpha_step"))
    if not (isinstance(alpha, str) and alpha == "auto"):
        if grid:
            raise ValueError("auto_alpha_args would have no effect: it needs alpha='auto'.")
        values = list(alpha) if isinstance(alpha, list | tuple) or getattr(alpha, "ndim", 0) > 0 else [alpha]
        return tuple(float(read_share("alpha", value)) for value in values or [alpha])
    if not grid:
        return DEFAULT_ALPHAS
    low, high = read_share("alpha_min", grid.get("alpha_min", 0)), read_share("alpha_max", grid.get("alpha_max", 1))
    step = read_rate("alpha_step", grid.get("alpha_step", 0.1))
    if low > high or step < 0.01:
        raise ValueError(f"auto_alpha_args={grid!r} needs alpha_min <= alpha_max, and an alpha_step of 0.01 or more.")
    return tuple(round(low + step * index, 6) for index in range(int((high - low) / step + 1e-6) + 1))


def weight_only_config(
    rules: tuple[OpRule, ...], recipes: Mapping[str, Any], samples: int | None
) -> INCWeightQuantizationConfig:
    algorithms = {rule.settings.weight.algorithm for rule in rules if not rule.settings.stays_float} - {None}
    methods = {Method.RTN if name == "minmax" else Method(name) for name in algorithms} or {Method.RTN}
    if len(methods) > 1:
        raise ValueError(f"algorithm is {' and '.join(sorted(methods))}, but all layers use one method.")
    method = methods.pop()
    _refuse_others(recipes, (f"{method}_args", "layer_wise_quant"), f"weight-only {method}")
    names = METHOD_ARGUMENTS[method]
    given = _arguments(recipes, f"{method}_args", tuple(names))
    options: dict[str, Any] = {ours: value for name, value in given.items() if (ours := names[name])}
    options = ({} if samples is None else {"num_samples": samples}) | options
    if method == Method.GPTQ and options.get("static_groups") is False:
        options.setdefault("desc_act", False)

    scheme, overrides = dict(THEIR_SCHEME), []
    for rule in rules:
        settings = _scheme(rule)
        is_float = settings.get("bits") == FLOAT_BITS
        if rule.argument != TYPES:
            overrides.append((f"{REGEX_PREFIX}^(?:{rule.pattern})$", settings))
        elif re.fullmatch(rule.pattern, "Linear") or re.fullmatch(rule.pattern, "Conv1D"):
            if is_float:
                overrides.append(("*", settings))
            else:
                scheme |= settings
        elif re.fullmatch(rule.pattern, "Embedding") and settings.keys() == {"bits"}:
            options["embedding_bits"] = settings["bits"]
        elif not is_float:
            raise ValueError(f"{rule}: weight-only takes schemes for 'Linear', and bits for 'Embedding'.")
    if overrides and overrides[0][0] == "*":  # Layers that are named again get what they don't say from the scheme.
        overrides = [(pattern, {"bits": scheme["bits"]} | settings) for pattern, settings in overrides]
    layer_wise = read_flag("layer_wise_quant", recipes["layer_wise_quant"]) if "layer_wise_quant" in recipes else None
    return INCWeightQuantizationConfig(
        quant_method=method, overrides=overrides, use_layer_wise=layer_wise, **scheme | options
    )


def _scheme(rule: OpRule) -> dict[str, Any]:
    weight = rule.settings.weight
    if rule.settings.stays_float:
        return {"bits": FLOAT_BITS}
    if rule.settings.activation.given() not in ({}, {"dtype": "fp32"}):
        raise ValueError(f"{rule}: settings for the activation would have no effect with approach='weight_only'.")
    if weight.granularity == "per_tensor":
        raise ValueError(f"{rule}: granularity='per_tensor' is not supported with approach='weight_only'.")
    bits = {"int4": 4, "int8": 8, "uint8": 8}.get(weight.dtype or "", weight.bits)
    if weight.bits not in (None, bits):
        raise ValueError(f"{rule}: dtype={weight.dtype!r} contradicts bits={weight.bits}.")
    group_size = -1 if weight.group_size is None and weight.granularity else weight.group_size
    settings = {"bits": bits, "group_size": group_size, "sym": weight.scheme and weight.scheme == "sym"}
    return {name: value for name, value in settings.items() if value is not None}


def _refuse_others(recipes: Mapping[str, Any], used: tuple[str, ...], approach: str) -> None:
    for name, value in recipes.items():
        if name not in (*used, *ON_BY_DEFAULT, *OFF_BY_DEFAULT):
            raise ValueError(f"recipes has no key {name!r}: {approach} takes {' and '.join(used)}.")
        if name not in used and bool(value) != (name in ON_BY_DEFAULT):
            raise ValueError(f"recipes[{name!r}]={value!r} is not supported: {approach} takes {' and '.join(used)}.")


def _arguments(outer: Mapping[str, Any], key: str, names: tuple[str, ...]) -> Mapping[str, Any]:
    arguments = outer.get(key) or {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"{key}={arguments!r} must be a dict.")
    if unknown := [name for name in arguments if name not in names]:
        raise ValueError(f"{key}[{unknown[0]!r}] is not supported: use {', '.join(names)}.")
    return arguments
