"""Labelled texts, from a file or a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configuration.workflow import Workflow
from ...data.columns import is_filled
from ...data.sampling import file_rows
from ...data.sources import first_line
from .columns import Columns, choose_columns

FILE_KEYS = {"train": "train_file", "validation": "validation_file", "test": "test_file"}


@dataclass
class Examples:
    source: str
    texts: list[list[str]]  # One column, or two.
    labels: list[Any]  # As they were written. Empty for texts to predict.
    names: list[str] | None = None  # Of the labels 0, 1 and so on, if the dataset has them.
    columns: Columns | None = None

    def __str__(self) -> str:
        return f"{len(self.texts[0]):,} examples of {self.source}: {self.columns}."


def read_examples(workflow: Workflow, split: str, earlier: Columns | None = None) -> Examples:
    """`earlier` are the columns that were taken of another split."""
    path = getattr(workflow, FILE_KEYS[split])
    source = path or f"the {split} split of {workflow.dataset_name or workflow.task_name}"
    expected = [*(workflow.text_columns or ()), workflow.label_column, *(earlier.names if earlier else ())]
    try:
        if path:
            data = file_rows(Path(path).expanduser(), [str(name) for name in expected if name is not None])
        else:
            data = _load_split(workflow, split)
        if not (rows := list(data)):
            raise ValueError("it must hold rows, each with a text and a label.")
        columns = choose_columns(rows, workflow.text_columns, workflow.label_column, split != "test", earlier)
        texts = [[str(cell).strip() for cell in _cells(rows, name)] for name in columns.texts]
        labels = [] if columns.label is None else _cells(rows, columns.label)
        names = getattr((getattr(data, "features", None) or {}).get(columns.label), "names", None)
        return Examples(source, texts, labels, names, columns)
    except (ValueError, OSError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"Can't read {source}: {getattr(error, 'strerror', None) or error}") from error


def _load_split(workflow: Workflow, split: str) -> Any:
    import datasets

    name, subset = workflow.dataset_name, workflow.dataset_config_name
    if not name:
        name, subset = (
            ("dair-ai/emotion", None) if workflow.task_name == "emotion" else ("nyu-mll/glue", workflow.task_name)
        )
    split += "_matched" * (workflow.task_name == "mnli" and split != "train")
    options = {"cache_dir": workflow.cache_dir, "token": workflow.use_auth_token or None}
    try:
        return datasets.load_dataset(name, subset, split=split, **options)
    except Exception as error:  # The Hub, HTTP and file system layers share no base class.
        cause = first_line(error)
        raise OSError(f"{cause}. Check the name and the connection, or give train_file and validation_file.") from error


def _cells(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    cells = [row.get(name) for row in rows]
    for number, cell in enumerate(cells, 1):
        if not is_filled(cell):
            raise ValueError(f"example {number} has nothing in the column {name!r}. Fill it in, or remove it.")
        if isinstance(cell, list | dict):
            raise ValueError(f"example {number} has {cell!r:.40} in the column {name!r}, and not one text or label.")
    return cells
