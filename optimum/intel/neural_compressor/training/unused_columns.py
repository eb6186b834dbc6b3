"""Trainer drops the columns that a model does not take, and says so only at the log level `info`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..data.columns import UnusedColumns


class NamesUnusedColumns:
    """A part of `INCTrainer`."""

    def _remove_unused_columns(self: Any, dataset: Any, description: str | None = None) -> Any:
        kept = super()._remove_unused_columns(dataset, description)  # type: ignore[misc]
        _unused(description).note([dict.fromkeys(dataset.column_names, True)], kept.column_names)
        return kept

    def _get_collator_with_removed_columns(self: Any, data_collator: Any, description: str | None = None) -> Any:
        collate = super()._get_collator_with_removed_columns(data_collator, description)  # type: ignore[misc]
        if not self.args.remove_unused_columns:
            return collate
        return partial(_collate, collate, _unused(description), self._signature_columns)


def _unused(description: str | None) -> UnusedColumns:
    return UnusedColumns((description or "training").lower())


def _collate(collate: Callable[[Any], Any], unused: UnusedColumns, taken: list[str], rows: list[Any]) -> Any:
    unused.note((row for row in rows if isinstance(row, Mapping)), taken)
    return collate(rows)
