"""Whether an adapter fits its base. Some methods move scales between layers, which changes what an adapter is given."""

import os
from typing import Any

from ...configuration.weight_only import INCWeightQuantizationConfig
from ...configuration.weight_spec import WeightSpec
from ...conversion.methods.table import folds_scales
from ...conversion.request import Request
from ...notices import say_once

UNSCALED = "rtn, hqq, autoround, or gptq with auto_scale=False"


def check_fits(adapter: str, wanted: Request | None) -> None:
    """For an adapter whose base is about to be quantized as `wanted`."""
    if method := wanted and _rescaling_method(wanted.spec):
        raise ValueError(
            f"The method {method} rescales the layers' inputs, so the adapter {adapter} would not fit: "
            f"use {UNSCALED}, or merge the adapter into the float model first."
        )


def warn_of_other_base(model: Any, base: str | None) -> None:
    """`base` is the name that an adapter's config gives. It proves nothing, since a folder may have moved."""
    config = getattr(model, "quantization_config", None)
    if not (isinstance(config, INCWeightQuantizationConfig) and (method := _rescaling_method(config.resolve()))):
        return
    if not model.hf_quantizer.was_loaded:
        say_once(
            f"{method} has rescaled the layers, so an adapter of this model fits the float one only in part, and the "
            "reverse. A new one names the float one as its base, unless you save this model and load it first."
        )
    elif base and os.path.realpath(base) != os.path.realpath(model.name_or_path):
        say_once(
            f"the adapter was made for {base}. Unless that is this same quantized model, it fits only in part: "
            f"{method} has rescaled the layers. Adapters of the float model need {UNSCALED}."
        )


def _rescaling_method(spec: Any) -> str | None:
    return str(spec.method) if isinstance(spec, WeightSpec) and folds_scales(spec) else None
