"""What a `PostTrainingQuantConfig` with the weight-only approach stands for."""

import re
from collections.abc import Mapping
from typing import Any

from ..op_rules import TYPES, OpRule
from ..post_training_recipes import read_arguments, refuse_others
from ..values import read_flag
from ..weight_only import INCWeightQuantizationConfig
from ..weight_spec import FLOAT_BITS, REGEX_PREFIX, Method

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


def weight_only_config(
    rules: tuple[OpRule, ...], recipes: Mapping[str, Any], samples: int | None
) -> INCWeightQuantizationConfig:
    algorithms = {rule.settings.weight.algorithm for rule in rules if not rule.settings.stays_float} - {None}
    methods = {Method.RTN if name == "minmax" else Method(name) for name in algorithms} or {Method.RTN}
    if len(methods) > 1:
        raise ValueError(f"algorithm is {' and '.join(sorted(methods))}, but all layers use one method.")
    method = methods.pop()
    refuse_others(recipes, (f"{method}_args", "layer_wise_quant"), f"weight-only {method}")
    names = METHOD_ARGUMENTS[method]
    given = read_arguments(recipes, f"{method}_args", tuple(names))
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
