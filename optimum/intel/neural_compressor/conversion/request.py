"""From any config that a user gives, or a folder holds, to a checked request."""

import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from _optimum_inc_hook import PACKAGE

from ..checkpoint.manifest import IMPORTED_KEY
from ..configuration.aware_training import QuantizationAwareTrainingConfig
from ..configuration.compat.neural_compressor_torch import is_neural_compressors, translate
from ..configuration.imported import ImportedConfig
from ..configuration.int8_spec import Int8Spec
from ..configuration.post_training import INCQuantizationMode, PostTrainingQuantConfig
from ..configuration.weight_only import INCWeightQuantizationConfig
from ..configuration.weight_spec import WeightSpec
from ..kernels.devices import CPU
from .methods.table import METHODS

Spec = TypeVar("Spec", bound=WeightSpec | Int8Spec)


@dataclass(frozen=True)
class Request:
    config: Any  # A copy, to be saved with the model: an `INCWeightQuantizationConfig` or `PostTrainingQuantConfig`.
    spec: WeightSpec | Int8Spec

    def on(self, device: torch.device) -> "Request":
        return replace(self, spec=on_device(self.spec, device))

    def using(self, **fields: Any) -> "Request":
        return replace(self, spec=replace(self.spec, **fields))


def resolve(config: Any, **attributes: Any) -> Request:
    """Each entry point calls this once, and hands the result on. `attributes` replace those of the config."""
    if isinstance(config, Request):
        return config
    if isinstance(config, PostTrainingQuantConfig) and config.is_weight_only:
        config = config.weight_only()
    elif is_neural_compressors(config):
        config = translate(config)
    elif not isinstance(config, INCWeightQuantizationConfig | PostTrainingQuantConfig):
        name = f"{type(config).__module__}.{type(config).__name__}"
        raise TypeError(f"{name} is not supported: use INCWeightQuantizationConfig or another config of {PACKAGE}.")
    config = copy.copy(config)
    for name, value in attributes.items():
        setattr(config, name, value)
    if isinstance(spec := config.resolve(), WeightSpec):
        METHODS[spec.method].requires()
    return Request(config, spec)


def on_device(spec: Spec, device: torch.device) -> Spec:
    """`device` computes, unless the config named a GPU itself."""
    return replace(spec, device=device) if spec.device == CPU else spec  # type: ignore[return-value]


def config_from_options(options: dict[str, Any]) -> Any:
    """The config whose `to_dict()` is `options`."""
    if IMPORTED_KEY in options:
        return ImportedConfig(**options)
    if options.get("approach") == INCQuantizationMode.AWARE_TRAINING.value:
        return QuantizationAwareTrainingConfig(**{key: options[key] for key in options.keys() - {"approach"}})
    return (PostTrainingQuantConfig if "approach" in options else INCWeightQuantizationConfig)(**options)
