"""Loads a pipeline of diffusers, some of whose components we have quantized."""

import importlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from ..atomic import recover
from ..checkpoint.checksums import Verification
from ..checkpoint.component import CONFIG_FILE, WEIGHTS_FILE, equip_component
from ..checkpoint.limits import check_settings
from ..checkpoint.manifest import FACTS_FILE, OUR_KEY, Manifest, is_ours, key_prefix
from ..checkpoint.reader import Reader
from ..kernels.devices import CPU, find_device
from ..model_files import Source, read_json
from ..weight import is_finite

try:
    diffusers: Any = importlib.import_module("diffusers")  # Its annotations are those of its placeholder classes.
except ModuleNotFoundError as error:
    raise ImportError("INCStableDiffusionPipeline needs diffusers: run `pip install diffusers`.") from error

COMPONENTS = ("text_encoder", "unet", "vae")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def load_pipeline(load_rest: Callable[..., Any], source: str, /, **kwargs: Any) -> Any:
    """`load_rest` is diffusers' `from_pretrained`, which is given the components that it could not load."""
    wanted = [name for name in COMPONENTS if name not in kwargs]
    folder = _fetch(source, [f"{name}/{file}" for name in wanted for file in (CONFIG_FILE, FACTS_FILE)], kwargs)
    configs = {name: config for name in wanted if (config := _quantized_config(folder / name))}
    device = find_device(kwargs.pop("device_map", None), "device_map") if configs else CPU
    for name, config in configs.items():
        if name != "text_encoder":  # Transformers loads that one, through our quantizer.
            folder = _fetch(source, [f"{name}/*"], kwargs)
            module_class = _module_class(config, folder / name)
            kwargs[name] = ComponentReader(folder / name, config).load(module_class, _dtype(name, kwargs))
    given = set(kwargs)
    pipeline = load_rest(source, **kwargs)
    for part in sorted(pipeline.components.keys() - given - configs.keys()):  # Int8 ones are checked already.
        Verification(sorted((folder / part).glob("*.safetensors"))).finish()
    Source.given(source, kwargs).remember(pipeline)
    return pipeline if device == CPU else pipeline.to(device)


class ComponentReader(Reader):
    """diffusers has no hooks around loading, so this also builds the module and reads what is float."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.config = {key: value for key, value in config.items() if key != "quantization_config"}
        super().__init__(Manifest.from_dict(config["quantization_config"][OUR_KEY]), [str(folder / WEIGHTS_FILE)])

    def load(self, module_class: Any, dtype: torch.dtype) -> Any:
        try:
            check_settings(self.config)
            with init_empty_weights(include_buffers=False):
                module = module_class.from_config(self.config)
        except Exception as error:  # Each module refuses sizes in its own way.
            raise self._damaged(f"no model can be built from its {CONFIG_FILE} ({error})") from error
        empty = torch.nn.Module.to(module, dtype).state_dict()
        layers = {key_prefix(name, None) for name in self.manifest.weights}
        stored = {*self.manifest.weights, *(key for key in self.shapes if key.rpartition(".")[0] not in layers)}
        if unknown := sorted(stored - empty.keys()):
            raise self._damaged(f"it stores {unknown[0]}, which the model of config.json does not have")
        with ExitStack() as stack:
            files = self._open(stack)
            floats = {
                name: self._read_plain(files, name, empty[name]) for name in empty if name not in self.manifest.weights
            }
        module.load_state_dict(floats, strict=False, assign=True)
        self.names, self.on_meta = {name: [name] for name in self.manifest.weights}, empty
        self._install_packed(module)
        self.verification.finish()
        equip_component(module, self.manifest.options, self.report)
        return module.eval()

    def _read_plain(self, files: dict[str, Any], name: str, empty: torch.Tensor) -> torch.Tensor:
        if name not in files:
            raise self._damaged(f"the tensor {name} is missing")
        tensor = files[name].get_tensor(name)
        if tensor.shape != empty.shape:
            raise self._damaged(f"{name} is {list(tensor.shape)}, but config.json makes it {list(empty.shape)}")
        if empty.is_floating_point() and not tensor.is_floating_point():
            raise self._damaged(f"{name} is quantized, but config.json does not say how")
        if not is_finite(tensor):
            raise self._damaged(f"{name} holds NaN or infinity")
        return tensor.to(empty.dtype)


def _fetch(source: str, patterns: list[str], options: dict[str, Any]) -> Path:
    """A folder with those of the pipeline's files that match. diffusers downloads only the files that it knows."""
    if os.path.isdir(source):
        recover(Path(source))
        return Path(source)
    hub_options = {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}
    try:
        return Path(snapshot_download(source, allow_patterns=["model_index.json", *patterns], **hub_options))
    except HFValidationError as error:
        raise FileNotFoundError(f"{source} is neither a folder nor the name of a model on the Hub.") from error


def _quantized_config(folder: Path) -> dict[str, Any] | None:
    """The config.json of a component that we quantized. None for one that is diffusers' to load."""
    config = read_json(folder / CONFIG_FILE)
    if is_ours(config.get("quantization_config")):
        return config
    facts = read_json(folder / FACTS_FILE)
    if not facts.get("quantization"):
        return None
    if "format_version" in facts:
        raise ValueError(f"{folder} is damaged: its {CONFIG_FILE} is missing or has lost its quantization_config.")
    raise ValueError(
        f"{folder} was quantized by optimum-intel 1.27 or older, into a pickle that optimum-inc does not load. "
        "Make it anew from the float pipeline: INCStableDiffusionPipeline.from_pretrained(FLOAT)"
        ".quantize(PostTrainingQuantConfig(approach='static'), prompts).save_pretrained(NEW)."
    )


def _module_class(config: dict[str, Any], folder: Path) -> Any:
    found = getattr(diffusers, name := str(config.get("_class_name")), None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        raise ValueError(f"{folder} holds a {name}, which is not a model of diffusers {diffusers.__version__}.")
    return found


def _dtype(name: str, options: dict[str, Any]) -> torch.dtype:
    """As diffusers reads it: one for all components, or one for each."""
    dtype = options.get("dtype") or options.get("torch_dtype")
    dtype = dtype.get(name, dtype.get("default")) if isinstance(dtype, dict) else dtype
    return dtype if isinstance(dtype, torch.dtype) else torch.float32
