"""optimum-inc: makes a Transformers model small and fast on CPUs, while it stays a Transformers model."""

from . import auto as _auto
from .auto import save_low_bit
from .configuration.legacy import AutoRoundConfig, AwqConfig, GPTQConfig, RtnConfig, TeqConfig
from .configuration.weight_only import INCWeightQuantizationConfig
from .modeling import INCModelForCausalLM
from .quantizer import INCQuantizer, convert_to_quantized_model
from .version import __version__

__all__ = [
    "AutoRoundConfig",
    "AwqConfig",
    "GPTQConfig",
    "INCModelForCausalLM",
    "INCQuantizer",
    "INCWeightQuantizationConfig",
    "RtnConfig",
    "TeqConfig",
    "__version__",
    "convert_to_quantized_model",
    "save_low_bit",
]

_auto.register()
