"""From any config that a user gives, or a folder holds, to one that can be carried out."""

import copy
from typing import Any

import torch

from _optimum_inc_hook import PACKAGE

from ..checkpoint.manifest import IMPORTED_KEY
from ..configuration.aware_training import QuantizationAwareTrainingConfig
from ..configuration.compat.neural_compressor_torch import is_neural_compressors, translate
from ..configuration.imported import ImportedConfig
from ..configuration.post_training import INCQuantizationMode, PostTrainingQuantConfig
from ..configuration.weight_only import INCWeightQuantizationConfig
from ..kernels.devices import CPU
from .methods.table import METHODS


def check_config(config: Any) -> Any:
    """The config to use: an `INCWeightQuantizationConfig`, or a `PostTrainingQuantConfig` for int8."""
    if isinstance(config, PostTrainingQuantConfig):
        if not config.is_weight_only:
            config.resolve()
            return config
        config = config.weight_only()
    if is_neural_compressors(config):
        config = translate(config)
    if not isinstance(config, INCWeightQuantizationConfig):
        name = f"{type(config).__module__}.{type(config).__name__}"
        raise TypeError(f"{name} is not supported: use INCWeightQuantizationConfig or another config of {PACKAGE}.")
    METHODS[config.resolve().method].requires()
    return config


def on_device(config: Any, device: torch.device) -> Any:
    """A checked copy that computes on `device`, unless the config names a GPU itself."""
    config = copy.copy(check_config(config))
    if config.resolve().device == CPU and device != CPU:
        config.device = device
    return config


def config_from_options(options: dict[str, Any]) -> Any:
    """The config whose `to_dict()` is `options`."""
    if IMPORTED_KEY in options:
        return ImportedConfig(**options)
    if options.get("approach") == INCQuantizationMode.AWARE_TRAINING.value:
        return QuantizationAwareTrainingConfig(**{key: options[key] for key in options.keys() - {"approach"}})
    return (PostTrainingQuantConfig if "approach" in options else INCWeightQuantizationConfig)(**options)
