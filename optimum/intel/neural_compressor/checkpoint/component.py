"""Saving a module of diffusers, such as a UNet. Its tensors are stored as a Transformers model's are."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from ..model_files import Source
from ..nn.layers import memory_footprint
from .folder import replacing, write_json
from .manifest import OUR_KEY
from .origin import find_origin
from .report import Report
from .writer import check_plain_parameters, describe_model, write_tensors

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# diffusers refuses a method that it does not know, and prints it.
METHOD = "optimum-inc (load it with INCStableDiffusionPipeline)"


def write_component(
    module: Any, folder: str | os.PathLike[str], options: dict[str, Any], report: Report | None
) -> None:
    """From now on, this is also what the module's `save_pretrained` does: its own can't write packed weights."""
    check_plain_parameters(module)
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
