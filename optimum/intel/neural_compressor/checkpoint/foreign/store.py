"""A folder's tensors, each read when it is asked for."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils.hub import get_checkpoint_shard_files

from ...model_files import download_options
from ..pickles import read_state
from ..weight_files import WeightFile

Store = dict[str, Callable[[], torch.Tensor]]


def find_shards(name: str, file: WeightFile, hub_options: dict[str, Any]) -> list[Path]:
    if file.path.suffix != ".json":
        return [file.path]
    file.check_index()
    return list(map(Path, get_checkpoint_shard_files(name, str(file.path), **download_options(hub_options))[0]))


def open_store(paths: list[Path], stack: ExitStack) -> Store:
    store: Store = {}
    for path in paths:
        if not path.is_file():
            raise ValueError(f"{path.name} is missing")
        tensors = _open_safetensors(path, stack) if path.suffix == ".safetensors" else _open_pickle(path)
        if twice := tensors.keys() & store.keys():
            raise ValueError(f"{min(twice)} is in two shards")
        store |= tensors
    return store


def _open_safetensors(path: Path, stack: ExitStack) -> Store:
    try:  # Not mapped, or what has been repacked would stay in memory as well.
        file = stack.enter_context(safe_open(path, framework="pt", backend="pread"))
    except SafetensorError as error:
        raise ValueError(f"{path.name} is cut short or not a safetensors file ({error})") from error
    keys = file.keys()
    return {key: partial(file.get_tensor, key) for key in keys}


def _open_pickle(path: Path) -> Store:
    state = read_state(path)
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.is_quantized or value.layout != torch.strided or value.is_meta:
            raise ValueError(f"{key} in {path.name} is no plain tensor")
    return {key: value.detach().clone for key, value in state.items()}
