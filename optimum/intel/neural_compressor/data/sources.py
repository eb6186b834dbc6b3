"""Turns whatever the user passed as `dataset` into a lazy stream of rows."""

import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from .files import read_file
from .rows import is_one_row

# `name` or `owner/name`. It may hold a version such as `-v1.5`, but doesn't end like a file.
_HUB_NAME = re.compile(r"(?!.*\.[A-Za-z]{2,}\d?$)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def describe(dataset: Any) -> str:
    if isinstance(dataset, str | os.PathLike):
        name = str(os.fspath(dataset))
        return repr(name if len(name) <= 250 else name[:60] + "...")
    return f"the dataset ({type(dataset).__name__})"


def first_line(error: Exception) -> str:
    """The `datasets` library's errors go on for pages."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def read(dataset: Any, column: str | None) -> Generator[Any, None, None]:
    if isinstance(dataset, str | os.PathLike):
        path = os.path.expanduser(dataset)
        if os.path.exists(path):
            yield from read_file(Path(path), [] if column is None else [column])
        elif isinstance(dataset, str) and is_hub_name(dataset):
            yield from _stream_from_hub(dataset)
        else:
            raise FileNotFoundError("no such file. Pass a file's path, a Hub name, or the texts themselves in a list.")
    elif isinstance(dataset, Mapping):
        yield from _training_split(dataset) if _has_splits(dataset) else [dataset]
    elif hasattr(dataset, "iterrows"):  # iterating over a DataFrame gives the names of its columns
        yield from (row.astype(object).where(row.notna(), None).to_dict() for _, row in dataset.iterrows())
    elif isinstance(dataset, DataLoader) and dataset.collate_fn is default_collate:
        yield from map(_restack, dataset)
    elif is_one_row(dataset):
        yield dataset
    elif isinstance(dataset, Iterable | torch.utils.data.Dataset) and not isinstance(dataset, bytes):
        yield from dataset  # type: ignore[misc]
    else:
        raise ValueError("pass a file's path, a Hub name, a Dataset, or a list of strings, chats or token ids.")


def _stream_from_hub(name: str) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(name, split="train", streaming=True).shuffle(seed=42)
    except Exception as error:  # the Hub, HTTP and file system layers share no base class
        cause = first_line(error)
        raise OSError(
            f"it is no local file, and streaming its train split from the Hub failed ({cause}). "
            "Check the name and the connection, or pass a local file or a loaded Dataset."
        ) from error


def _has_splits(dataset: Mapping[str, Any]) -> bool:
    return bool(dataset) and all(hasattr(split, "column_names") for split in dataset.values())


def _training_split(splits: Mapping[str, Any]) -> Any:
    if "train" not in splits and len(splits) > 1:
        raise ValueError(f"it has no train split. Pass one of its splits: {', '.join(map(str, splits))}.")
    return splits.get("train", next(iter(splits.values())))


def _restack(batch: Any) -> Any:
    """PyTorch collates lists of ids into one tensor a position, which would read as transposed text."""
    if isinstance(batch, Mapping):
        return {name: _restack(value) for name, value in batch.items()}
    if isinstance(batch, list) and batch and all(torch.is_tensor(item) and item.ndim == 1 for item in batch):
        return torch.stack(batch, dim=1)
    return batch
