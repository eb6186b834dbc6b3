"""Labelled texts, from a file or a dataset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configuration.workflow import Workflow
from ...text.columns import is_prose, is_text_name, words
from ...text.files import read_file
from ...text.sources import first_line

LABEL_NAMES = ("label", "labels", "target", "class", "category", "sentiment", "score")
PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"), ("question1", "question2"))
FILE_KEYS = {"train": "train_file", "validation": "validation_file", "test": "test_file"}
SAMPLE_ROWS = 200


@dataclass
class Examples:
    source: str
    texts: list[list[str]]  # One column, or two.
    labels: list[Any]  # As they were written. Empty for texts to predict.
    names: list[str] | None = None  # Of the labels 0, 1 and so on, if the dataset has them.


def read_examples(workflow: Workflow, split: str) -> Examples:
    path = getattr(workflow, FILE_KEYS[split])
    source = path or f"the {split} split of {workflow.dataset_name or workflow.task_name}"
    try:
        data = _read_rows(path, workflow) if path else _load_split(workflow, split)
        rows = list(data)
        if not rows or not all(isinstance(row, Mapping) for row in rows):
            raise ValueError("it must hold rows, each with a text and a label.")
        texts, label = _choose_columns(rows[:SAMPLE_ROWS], workflow, needs_label=split != "test")
        names = getattr(getattr(data, "features", {}).get(label), "names", None)
        labels = [] if label is None else _cells(rows, label)
        return Examples(source, [[str(cell).strip() for cell in _cells(rows, name)] for name in texts], labels, names)
    except (ValueError, OSError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"Can't read {source}: {getattr(error, 'strerror', None) or error}") from error


def _read_rows(path: str, workflow: Workflow) -> Iterable[Any]:
    # A known name tells a header from a first row.
    return read_file(Path(path).expanduser(), workflow.label_column or LABEL_NAMES[0])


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


def _choose_columns(rows: Sequence[Mapping[str, Any]], workflow: Workflow, needs_label: bool) -> tuple[list[str], Any]:
    """The names of the texts, and of the label."""
    cells = {name: [row.get(name) for row in rows] for row in rows for name in row}
    names = {str(name).strip().casefold(): name for name in cells}
    listed = ", ".join(map(repr, cells))

    def find(key: str, name: Any) -> str:
        if (plain := str(name).strip().casefold()) not in names:
            raise ValueError(f"{key} names {name!r}, but the columns are {listed}.")
        return names[plain]

    label = next((names[name] for name in LABEL_NAMES if name in names), None)
    if workflow.label_column and needs_label:
        label = find("label_column", workflow.label_column)
    if workflow.text_columns:
        texts = [find("text_columns", name) for name in workflow.text_columns]
    else:
        others = [name for name in cells if name != label]
        texts = (
            next(([names[name] for name in pair] for pair in PAIRS if names.keys() >= set(pair)), [])
            or [name for name in others if is_prose(cells[name])]
            or [name for name in others if is_text_name(name, None)]
            or [name for name in others if any(map(words, cells[name]))][: 3 * (label is not None)]
        )
    if len(texts) not in (1, 2):
        raise ValueError(f"it is not clear which of {listed} hold the text. Give one or two as text_columns.")
    if needs_label and label is None:
        others = [name for name in cells if name not in texts and any(map(_is_filled, cells[name]))]
        if len(others) != 1:
            raise ValueError(f"it is not clear which of {listed} holds the label. Give it as label_column.")
        label = others[0]
    return texts, label if needs_label else None


def _cells(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    cells = [row.get(name) for row in rows]
    for number, cell in enumerate(cells, 1):
        if not _is_filled(cell):
            raise ValueError(f"example {number} has nothing in the column {name!r}. Fill it in, or remove it.")
        if isinstance(cell, list | dict):
            raise ValueError(f"example {number} has {cell!r:.40} in the column {name!r}, and not one text or label.")
    return cells


def _is_filled(cell: Any) -> bool:
    return cell is not None and cell == cell and bool(str(cell).strip())
