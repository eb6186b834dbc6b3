"""The `recipes` of a `PostTrainingQuantConfig`."""

from collections.abc import Mapping
from typing import Any

from .int8_spec import DEFAULT_ALPHAS
from .names import suggestion
from .values import read_flag, read_rate, read_share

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


def read_alphas(recipes: Mapping[str, Any]) -> tuple[float, ...] | None:
    """SmoothQuant's candidates; none if it is switched off, and None if the recipes don't say."""
    refuse_others(recipes, ("smooth_quant", "smooth_quant_args"), "int8")
    arguments = read_arguments(recipes, "smooth_quant_args", ("alpha", "auto_alpha_args", "folding"))
    if not read_flag("smooth_quant", recipes.get("smooth_quant")):
        if arguments and recipes.get("smooth_quant") is None:
            raise ValueError("smooth_quant_args would have no effect: add 'smooth_quant': True to recipes.")
        return None if recipes.get("smooth_quant") is None else ()
    alpha = arguments.get("alpha", 0.5)
    grid = read_arguments(arguments, "auto_alpha_args", ("alpha_min", "alpha_max", "alpha_step"))
    if not (isinstance(alpha, str) and alpha == "auto"):
        if grid:
            raise ValueError("auto_alpha_args would have no effect: it needs alpha='auto'.")
        values = list(alpha) if isinstance(alpha, list | tuple) or getattr(alpha, "ndim", 0) > 0 else [alpha]
        return tuple(read_share("alpha", value) for value in values or [alpha])
    if not grid:
        return DEFAULT_ALPHAS
    low, high = read_share("alpha_min", grid.get("alpha_min", 0)), read_share("alpha_max", grid.get("alpha_max", 1))
    step = read_rate("alpha_step", grid.get("alpha_step", 0.1))
    if low > high or step < 0.01:
        raise ValueError(f"auto_alpha_args={grid!r} needs alpha_min <= alpha_max, and an alpha_step of 0.01 or more.")
    return tuple(round(low + step * index, 6) for index in range(int((high - low) / step + 1e-6) + 1))


def refuse_others(recipes: Mapping[str, Any], used: tuple[str, ...], approach: str) -> None:
    for name, value in recipes.items():
        if name not in (*used, *ON_BY_DEFAULT, *OFF_BY_DEFAULT):
            raise ValueError(f"recipes has no key {name!r} for {approach}: {suggestion(name, used)}")
        if name not in used and bool(value) != (name in ON_BY_DEFAULT):
            raise ValueError(f"recipes[{name!r}]={value!r} is not supported: {approach} takes {' and '.join(used)}.")


def read_arguments(outer: Mapping[str, Any], key: str, names: tuple[str, ...]) -> Mapping[str, Any]:
    arguments = outer.get(key) or {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"{key}={arguments!r} must be a dict.")
    if unknown := [name for name in arguments if name not in names]:
        raise ValueError(f"{key}[{unknown[0]!r}] is not supported: {suggestion(unknown[0], names)}")
    return arguments
