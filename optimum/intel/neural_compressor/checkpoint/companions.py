"""The files beside a model that decide what goes into it, and what is made of its outputs."""

import json
import shutil
from pathlib import Path, PurePosixPath

from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..model_files import Source
from ..notices import say_once

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
MORE_PROCESSOR_FILES = ("video_preprocessor_config.json", "chat_template.json")
# What sentence-transformers reads. Without them it pools by the mean and does not normalize, whatever the model is.
MODULES_FILE = "modules.json"
SENTENCE_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json")


def copy_companions(source: Source, staged: Path) -> None:
    """Files that `staged` has already stay as they are."""
    files: dict[str, Path] = {}
    try:
        files |= _find(source, PROCESSOR_FILES)
        files |= _find(source, MORE_PROCESSOR_FILES) if files else {}
        files |= _sentence_files(source)
    except (OSError, ValueError) as error:  # Quantizing took long, and the weights are worth saving all the same.
        say_once(f"the processor or pooling files of {source.name} may be missing from the saved folder: {error}")
    for name, path in files.items():
        if not (target := staged / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _sentence_files(source: Source) -> dict[str, Path]:
    if not (listing := source.find(MODULES_FILE)):
        return {}
    files = {MODULES_FILE: listing} | _find(source, SENTENCE_FILES)
    for folder in _module_folders(listing):
        if source.folder and (local := source.folder / folder).is_dir():
            files |= {
                f"{folder}/{path.relative_to(local).as_posix()}": path for path in local.rglob("*") if path.is_file()
            }
        elif settings := _find(source, (f"{folder}/config.json",)):
            files |= settings
            files |= _find(source, (f"{folder}/{SAFE_WEIGHTS_NAME}",)) or _find(source, (f"{folder}/{WEIGHTS_NAME}",))
    return files


def _module_folders(listing: Path) -> list[PurePosixPath]:
    try:
        folders = [PurePosixPath(module["path"]) for module in json.loads(listing.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{listing} is damaged: it should list modules, each with a path.") from error
    for folder in folders:
        if folder.is_absolute() or ".." in folder.parts:
            raise ValueError(f"{listing} is damaged: the path {folder} leads out of the model's folder.")
    return [folder for folder in folders if folder.parts]  # The empty path is the model itself.


def _find(source: Source, names: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name in names if (path := source.find(name))}
