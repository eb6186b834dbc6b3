"""Texts, images and sound, made into a model's inputs by the tokenizer or processor that it came with."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import transformers

from ...data.columns import UnusedColumns, choose_column, listed
from ...data.media import samples_at
from ...data.sampling import hub_dataset, is_local, local_rows
from ...data.tokenizer import context_length, tokenizer_beside, well_formed
from ...model_files import Source
from ...notices import say_once

LONGEST_TEXT = 512
IMAGE_COLUMNS, SOUND_COLUMNS = ("image", "img"), ("audio",)


def named_rows(source: str | os.PathLike[str], count: int, seed: int, model: Any) -> list[Any]:
    """Of a file, a folder or a Hub name. Of a table of text, just the texts."""
    if is_local(source):
        rows = local_rows(source, count, seed)
    else:
        rows = hub_dataset(os.fspath(source), None, count, seed, split="train", streaming=True)
    if not rows or getattr(model, "main_input_name", None) != "input_ids" or "input_ids" in rows[0]:
        return rows
    try:
        column = choose_column(rows, None)
    except ValueError as error:
        raise ValueError(
            f"It is not clear which of the columns {listed(rows[0])} of {source} holds the text: make the model's "
            "inputs with the preprocess_function of get_calibration_dataset."
        ) from error
    UnusedColumns(f"calibration on {source}").note(rows, [column])
    texts = [row[column] for row in rows if row[column] and str(row[column]).strip()]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"The column {column} of {source} holds something other than text.")
    return texts


class Preparer:
    def __init__(self, model: Any, unused: UnusedColumns) -> None:
        self.model, self.main, self.unused = model, getattr(model, "main_input_name", None), unused

    def __call__(self, row: Any) -> Any:
        """Rows that are the model's inputs already, or that we can't make into them, come back as they are."""
        if self.main == "input_ids":
            return self._text(row) if isinstance(row, str) else row
        if self.main == "pixel_values":
            image = self._cell(row, IMAGE_COLUMNS)
            return (
                _only_row(self._images(image.convert("RGB"), return_tensors="pt")) if hasattr(image, "convert") else row
            )
        if self.main in ("input_features", "input_values"):
            sound = self._cell(row, SOUND_COLUMNS)
            if sound is not row or (isinstance(row, Mapping) and "array" in row) or getattr(row, "ndim", 0) == 1:
                rate = self._sounds.sampling_rate
                return _only_row(self._sounds(samples_at(sound, rate), sampling_rate=rate, return_tensors="pt"))
        return row

    def _cell(self, row: Any, columns: tuple[str, ...]) -> Any:
        is_raw = isinstance(row, Mapping) and self.main not in row
        if (name := next((name for name in columns if is_raw and name in row), None)) is None:
            return row
        self.unused.note([row], [name])
        return row[name]

    def _text(self, text: str) -> dict[str, Any]:
        # Two short of the context, since some encoders number their positions from 2.
        length = min(LONGEST_TEXT, (context_length(self.model) or LONGEST_TEXT + 2) - 2)
        text = well_formed(text)
        if len(self._tokenizer(text, truncation=True, max_length=length + 1)["input_ids"]) > length:
            say_once(f"calibration uses only the first {length} tokens of a longer text.")
        return dict(self._tokenizer(text, truncation=True, max_length=length))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if (tokenizer := tokenizer_beside(self.model)) is None:
            raise self._missing("text", "tokenizer")
        return tokenizer

    @functools.cached_property
    def _images(self) -> Any:
        return self._load("AutoImageProcessor", "images", "image processor")

    @functools.cached_property
    def _sounds(self) -> Any:
        return self._load("AutoFeatureExtractor", "sound", "feature extractor")

    def _load(self, auto_class: str, kind: str, tool: str) -> Any:
        source = Source.of(self.model)
        try:
            return getattr(transformers, auto_class).from_pretrained(
                source.name, **{"trust_remote_code": False} | source.options
            )
        except (OSError, ValueError) as error:
            raise self._missing(kind, tool) from error

    def _missing(self, kind: str, tool: str) -> ValueError:
        return ValueError(
            f"calibration_dataset holds {kind}, but no {tool} was found where the model came from: "
            f"give rows with the column {self.main}."
        )


def _only_row(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value[0] for name, value in batch.items()}
