"""The table of formats, and finding which one a folder is in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...model_files import find_file, read_json
from ..manifest import is_ours
from ..pickles import mentions
from ..weight_files import USUAL_NAMES, WeightFile, find_weight_file
from .auto_round import auto_round_format
from .awq import awq_format
from .compressed_tensors import compressed_tensors_format
from .gptq import gptq_format
from .layer import Format, require
from .neural_compressor import is_neural_compressors, neural_compressor_format, per_layer_format

# By quant_method.
FORMATS: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "gptq": gptq_format,
    "awq": awq_format,
    "auto-round": auto_round_format,
    "compressed-tensors": compressed_tensors_format,
    "rtn": neural_compressor_format,
    "teq": neural_compressor_format,
    "autoround": neural_compressor_format,
}
# The keys of config.json that may hold the settings. llm-compressor began with the second.
CONFIG_KEYS = ("quantization_config", "compression_config")
PER_LAYER_FILE, PER_LAYER_WEIGHTS = "qconfig.json", "quantized_weight.pt"
# Where config.json has none: the file that does, and the method that it leaves unsaid.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", PER_LAYER_FILE: None}


@dataclass(frozen=True)
class Description:
    """Another tool's settings."""

    settings: dict[str, Any]
    is_per_layer: bool = False

    def check_method(self) -> None:
        if not self.is_per_layer:
            require(self.settings, "quant_method", *FORMATS)

    def format(self, keys: Collection[str]) -> Format:
        if self.is_per_layer:
            return per_layer_format(self.settings)
        if is_neural_compressors(self.settings, keys):
            return neural_compressor_format(self.settings)
        return FORMATS[require(self.settings, "quant_method", *FORMATS)](self.settings)

    def file_names(self) -> tuple[str, ...]:
        if self.is_per_layer:
            return (PER_LAYER_WEIGHTS,)
        bits, size, stem = map(self.settings.get, ("bits", "group_size", "model_file_base_name"))
        stem = Path(str(stem or f"gptq_model-{bits}bit-{size}g")).name  # AutoGPTQ's own name for it.
        return (*USUAL_NAMES, f"{stem}.safetensors", f"{stem}.bin")


def description_in(config: Any) -> Description | None:
    """None for a float model, and for one of ours."""
    places = (getattr(each, key, None) for each in (config, config.get_text_config()) for key in CONFIG_KEYS)
    settings: Any = next((each for each in places if each is not None), None)
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if settings is None or is_ours(settings):
        return None
    if not isinstance(settings, dict):
        raise ValueError(f"{config.name_or_path} is damaged: its quantization_config is not an object.")
    return Description(settings)


def description_beside(name: str, file: WeightFile | None, hub_options: dict[str, Any]) -> Description | None:
    if (file := file or find_weight_file(name, **hub_options)) and not _has_codes(file):
        return None  # A float model may have a config saved beside it.
    for file_name, method in SIDE_FILES.items():
        if path := find_file(name, file_name, **hub_options):
            settings = read_json(path)
            return Description({"quant_method": method} | settings) if method else Description(settings, True)
    return None


def _has_codes(file: WeightFile) -> bool:
    keys = file.names()
    return mentions(file.path, ".qweight") if keys is None else any(key.endswith(".qweight") for key in keys)
