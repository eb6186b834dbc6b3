"""The config objects of `neural_compressor.torch.quantization`, translated. That package is never imported."""

import inspect
import re
from typing import Any

from ..weight_only import INCWeightQuantizationConfig
from ..weight_spec import FLOAT_BITS, REGEX_PREFIX, Method
from .neural_compressor_transformers import calibration_defaults

OUR_NAMES = {
    "act_order": "desc_act",
    "percdamp": "damp_percent",
    "use_auto_scale": "auto_scale",
    "use_auto_clip": "auto_clip",
    "nsamples": "num_samples",
    "seqlen": "seq_len",
    "device_map": "device",
} | {
    name: name
    for name in (
        *("use_layer_wise", "use_mse_search", "scale_dtype", "block_size", "static_groups", "true_sequential"),
        *("iters", "lr", "minmax_lr", "gradient_accumulate_steps", "batch_size", "seed", "tokenizer", "dataset"),
    )
}
SCHEME_NAMES = ("dtype", "bits", "group_size", "use_sym", "scheme")
# Values other than the defaults that ask for what happens here anyway.
ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "use_full_range": (True,),
    "enable_full_range": (True,),
    "folding": (True, False),
    "amp": (False,),
    "act_bits": (16, 32),
    "device_map": ("cpu", "auto"),
}
BOOKKEEPING = ("params_list", "non_tunable_params")
# Its `prepare` adds these to a config, to leave the head float.
HEAD_PATTERNS = (".*lm_head", ".*output_layer", ".*embed_out")


def is_neural_compressors(config: Any) -> bool:
    return any(base.__module__ == "neural_compressor.common.base_config" for base in type(config).__mro__)


def translate(config: Any) -> INCWeightQuantizationConfig:
    if config.name not in list(Method):
        raise ValueError(
            f"{type(config).__name__} of Neural Compressor is not supported: use one of its RTNConfig, GPTQConfig, "
            "AWQConfig, TEQConfig, HQQConfig and AutoRoundConfig."
        )
    method, changed = Method(config.name), _changed(config)
    scheme = _scheme(config)
    is_white_list = config.global_config is None
    overrides = [("*", {"bits": FLOAT_BITS})] if is_white_list or scheme["bits"] == FLOAT_BITS else []
    for pattern, local in config.local_config.items():
        if pattern not in HEAD_PATTERNS or local.dtype != "fp32" or config.quant_lm_head:
            overrides.append(_override(pattern, local, config))
    arguments = {} if scheme["bits"] == FLOAT_BITS else scheme
    for name, value in changed.items():
        if name in OUR_NAMES:
            arguments[OUR_NAMES[name]] = value
        elif name != "quant_lm_head":
            raise ValueError(f"{name}={value!r} of {type(config).__name__} is not supported: leave it at its default.")
    return INCWeightQuantizationConfig(
        quant_method=method,
        embedding_bits=8 if config.quant_lm_head else FLOAT_BITS,
        overrides=overrides,
        **_their_defaults(config) | arguments,
    )


def _their_defaults(config: Any) -> dict[str, Any]:
    """Those that differ from ours, and change the result."""
    if config.name == Method.GPTQ:
        return {
            "desc_act": False,
            "static_groups": bool(config.act_order),
            "use_mse_search": False,
            "auto_scale": False,
        }
    if config.name == Method.AUTOROUND:
        return calibration_defaults(getattr(config, "dataset", None))
    return {}


def _changed(config: Any) -> dict[str, Any]:
    """What the program set, apart from the scheme. Further keywords become attributes, with no default."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(type(config)).parameters.items()}
    return {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and name not in (*BOOKKEEPING, *SCHEME_NAMES)
        if (value != defaults[name] if name in defaults else value is not None)
        if value not in ALREADY_SO.get(name, ())
    }


def _scheme(config: Any, outer: dict[str, Any] | None = None) -> dict[str, Any]:
    """In our spelling. AutoRoundConfig leaves values None, to take them from its preset or the `outer` scheme."""
    if config.dtype == "fp32":
        return {"bits": FLOAT_BITS}
    if not (integer := re.fullmatch(r"int(\d?)", str(config.dtype or "int"))):
        raise ValueError(f"dtype={config.dtype!r} is not supported: use int, int2 to int8, or fp32 for float.")
    name = getattr(config, "scheme", "W4A16")
    if not (preset := re.fullmatch(r"W(\d)A16(?:G(\d+))?", str(name).upper())):
        raise ValueError(f"scheme={name!r} is not supported: use one of integer weights alone, such as W4A16.")
    scheme = {"bits": int(preset[1]), "group_size": int(preset[2] or 128), "sym": config.name != Method.HQQ}
    given = {
        "bits": int(integer[1]) if integer[1] else config.bits,
        "group_size": config.group_size,
        "sym": getattr(config, "use_sym", None),
    }
    scheme = outer if outer and outer["bits"] != FLOAT_BITS and name == "W4A16" else scheme
    scheme = scheme | {key: value for key, value in given.items() if value is not None}
    return {"bits": FLOAT_BITS} if scheme["bits"] in (16, 32) else scheme


def _override(pattern: Any, local: Any, config: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(pattern, str):
        raise ValueError(f"set_local and white_list take patterns of names here, not types such as {pattern!r}.")
    scheme = _scheme(local, _scheme(config) if config.name == Method.AUTOROUND else None)
    if scheme["bits"] != FLOAT_BITS:
        if local.name != config.name:
            raise ValueError(f"set_local({pattern!r}) asks for {local.name}, but all layers use one method.")
        for name, value in _changed(local).items():
            if value is not (outer := getattr(config, name, None)) and value != outer:
                raise ValueError(f"{name} in set_local({pattern!r}) is not supported: set it for the whole model.")
    # Neural Compressor matches from the start of a name, and auto-round anywhere in it.
    start = "" if config.name == Method.AUTOROUND else "^"
    return f"{REGEX_PREFIX}{start}(?:{pattern})", scheme | {"required": pattern not in HEAD_PATTERNS}
