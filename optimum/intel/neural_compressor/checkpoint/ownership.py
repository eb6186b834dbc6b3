"""Which files of an output are ours to replace, and which are the user's."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..atomic import check_room, files_in, recover
from .checksums import checksum_of
from .manifest import FACTS_FILE, is_ours

ADAPTER_CONFIG, PIPELINE_INDEX = "adapter_config.json", "model_index.json"
# What Transformers or diffusers would load in place of new weights beside them.
LOADED_FIRST = (
    SAFE_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")


def check_output(folder: str | os.PathLike[str], needed_bytes: int = 0, any_model: bool = False) -> Path:
    """Raises if saving there would fail or lose something, and leaves nothing behind. Returns the real path.

    Only a model that we quantized is replaced, unless `any_model`. So a model is never saved over its own source.
    """
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"The output {folder} is a file: give a folder.")
    recover(target)
    if target.exists() and not any_model and (obstacle := _obstacle(target)):
        raise FileExistsError(f"{folder} holds {obstacle}, which saving would replace: give another folder.")
    if not any_model:
        refuse_adapter(folder, (target / ADAPTER_CONFIG).exists())
    check_room(folder, target, needed_bytes)
    return target


def refuse_adapter(output: str | os.PathLike[str], has_adapter: bool) -> None:
    if has_adapter:
        raise FileExistsError(
            f"{output} holds an adapter, which Transformers would apply on top of the model that is saved there: "
            f"save it elsewhere, or move {ADAPTER_CONFIG} and its weights away."
        )


def our_files(folder: Path) -> dict[str, bool]:
    """The files that our last save there wrote, each with whether it is still as we left it."""
    facts, found = our_facts(folder), {}
    sums = checksums_in(facts)

    def is_same(name: str) -> bool:
        return not sums.get(name) or ((folder / name).is_file() and checksum_of(folder / name) == sums[name])

    for entry in set(os.listdir(folder)).intersection(names_in(facts.get("files"))) if facts else ():
        if not (path := folder / entry).is_dir():
            found[entry] = is_same(entry)
        elif our_facts(path) and not path.is_symlink():  # A component of a pipeline, which may have been saved anew.
            found |= {f"{entry}/{name}": same for name, same in our_files(path).items()}
        else:
            found |= {name: is_same(name) for each in files_in(path) if (name := f"{entry}/{each}") in sums}
    return found


def our_facts(folder: Path) -> dict[str, Any]:
    facts = read_object(folder / FACTS_FILE)
    return facts if "format_version" in facts else {}


def checksums_in(facts: dict[str, Any]) -> dict[str, Any]:
    return facts["checksums"] if isinstance(facts.get("checksums"), dict) else {}


def superseded(new: Collection[str], present: Collection[str], read: Callable[[str], dict[str, Any]]) -> set[str]:
    """Those of the files `present` that would be loaded in place of the `new` ones, with the shards of an index."""
    found = set()
    for parent in {PurePosixPath(name).parent for name in new if PurePosixPath(name).name in LOADED_FIRST}:
        for name in {str(parent / each) for each in LOADED_FIRST}.intersection(present):
            shards = read(name).get("weight_map") if name.endswith(".json") else None
            names = names_in(list(shards.values())) if isinstance(shards, dict) else []
            names = [each for each in names if each.endswith(".safetensors") and "/" not in each]
            found |= {name, *(str(parent / each) for each in names)}
    return found.intersection(present).difference(new)


def superseded_in(target: Path, staged: Path) -> set[str]:
    new = files_in(staged)
    parents = {PurePosixPath(name).parent for name in new}
    present = [str(parent / path.name) for parent in parents for path in (target / parent).glob("*") if path.is_file()]
    return superseded(new, present, lambda name: read_object(target / name))


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or holds no JSON object."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def names_in(values: Any) -> list[str]:
    """Of a list in a file that may be anybody's."""
    return [name for name in values if isinstance(name, str)] if isinstance(values, list | dict) else []


def _obstacle(folder: Path) -> str | None:
    config, facts, names = read_object(folder / CONFIG_NAME), our_facts(folder), set(os.listdir(folder))
    if is_ours(config.get("quantization_config")) or (not config and facts.get("quantization")):
        return None
    if PIPELINE_INDEX in names:
        return None if facts else "a pipeline that optimum-inc did not save"
    has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in names - {"training_args.bin"})
    if names.intersection(LOADED_FIRST) or (has_weights and CONFIG_NAME in names):
        return "a model that optimum-inc did not quantize"
    if CONFIG_NAME in names and not config.keys() & {"model_type", "_class_name"}:
        return f"a {CONFIG_NAME} that optimum-inc did not save"
    if FACTS_FILE in names and not (facts or "quantization" in read_object(folder / FACTS_FILE)):
        return f"an {FACTS_FILE} that optimum-inc did not save"
    return None
