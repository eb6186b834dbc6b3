"""Saving and loading a module of diffusers, such as a UNet. Its tensors are stored as a Transformers model's are."""

import json
import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from ..model_files import Source
from ..nn.layers import find_holder, install, memory_footprint
from ..weight import is_finite
from .folder import replacing, write_json
from .limits import check_settings
from .manifest import OUR_KEY, Manifest, key_prefix
from .origin import find_origin
from .reader import Reader, read_weight
from .report import Report
from .writer import describe_model, write_tensors

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# diffusers refuses a method that it does not know, and prints it.
METHOD = "optimum-inc (load it with INCStableDiffusionPipeline)"


def write_component(
    module: Any, folder: str | os.PathLike[str], options: dict[str, Any], report: Report | None
) -> None:
    """From now on, this is also what the module's `save_pretrained` does: its own can't write packed weights."""
    equip_component(module, options, report)
    description = {"quant_method": METHOD, OUR_KEY: describe_model(module, options)[OUR_KEY]}
    config = json.loads(module.to_json_string()) | {"quantization_config": description}
    card = {"origin": find_origin(Source(str(config.pop("_name_or_path", "")))), "library": "diffusers"}
    with replacing(folder, memory_footprint(module), any_model=is_place_in_pipeline(module, folder)) as draft:
        write_json(draft.folder / CONFIG_FILE, config)
        write_tensors(module, draft.folder, max_shard_size=sys.maxsize)
        draft.facts = {"quantization": options, "report": report and report.to_dict(), "card": card}


def is_place_in_pipeline(module: Any, folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` is that of this kind of module in a saved pipeline, and not where the module came from."""
    if not hasattr(module, "to_json_string"):
        raise TypeError(f"Expected a model of Transformers or diffusers, not {type(module).__name__}.")
    folder = Path(folder).expanduser().resolve()
    source = Path(module.config.get("_name_or_path", os.devnull)).resolve()
    try:
        saved_class = json.loads((folder.parent / "model_index.json").read_bytes())[folder.name][1]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    return saved_class == type(module).__name__ and source not in (folder, folder.parent)


def equip_component(module: Any, options: dict[str, Any], report: Report | None) -> None:
    module.quantization_report = report
    module.save_pretrained = partial(_save_pretrained, module, options)


def _save_pretrained(
    module: Any, options: dict[str, Any], save_directory: str | os.PathLike[str], **kwargs: Any
) -> None:
    refuse_save_options(kwargs)
    write_component(module, save_directory, options, module.quantization_report)


def refuse_save_options(given: dict[str, Any]) -> None:
    """Passes only those that ask for what happens anyway."""
    usual = {"safe_serialization": True, "is_main_process": True, "push_to_hub": False, "use_flashpack": False}
    if refused := [f"{name}={value!r}" for name, value in given.items() if value != usual.get(name)]:
        raise ValueError(f"Saving with optimum-inc does not support {', '.join(refused)}.")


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
            for name, kind in self.manifest.weights.items():
                try:
                    install(read_weight(files, name, kind, empty[name]), [find_holder(module, name)])
                except ValueError as error:
                    raise self._damaged(f"{name} can't be read: {error}") from error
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
