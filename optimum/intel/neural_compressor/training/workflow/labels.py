"""From labels as they are written to the outputs of a model."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .examples import Examples

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?")
Label = str | float
# Beside a label of so many examples, one of a single example is taken for a slip.
COMMON = 5


@dataclass(frozen=True)
class Labels:
    names: list[str]  # One for each output. A single one is a regression.
    indices: dict[Label, int]

    @property
    def is_regression(self) -> bool:
        return len(self.names) == 1

    def encode(self, examples: Examples) -> list[Any]:
        # A dataset's own names count where the model has them too, since their order may differ.
        names = examples.names if examples.names and set(map(_plain, examples.names)) <= self.indices.keys() else None
        labels = [_plain(names[cell] if names and cell >= 0 else cell) for cell in examples.labels]
        for number, label in enumerate(labels, 1):
            if not (isinstance(label, float) if self.is_regression else label in self.indices):
                fault = f"Example {number} of {examples.source} has the label {examples.labels[number - 1]!r}"
                if self.is_regression:
                    raise ValueError(f"{fault}, and not a number.")
                raise ValueError(
                    f"{fault}, and not one of {', '.join(self.names)}. "
                    "To say which label stands for each output, list them in order as `labels`."
                )
        return labels if self.is_regression else [self.indices[label] for label in labels]


def find_labels(examples: Examples | None, given: Sequence[Any] | None, head: list[str] | None, scores: bool) -> Labels:
    """`head` names the outputs of a trained model, which then decide. `scores` says that it is a regression."""
    if given is not None:
        if len(set(map(_plain, given))) != len(given) or len(given) < 2 or (head and len(head) != len(given)):
            raise ValueError(f"labels: {given} must list {len(head) if head else 'two or more'} different labels.")
        return Labels(head or list(map(str, given)), {_plain(label): index for index, label in enumerate(given)})
    if head or examples is None or examples.names:
        names = head or (examples and examples.names) or []
        numbers: dict[Label, int] = {float(index): index for index in range(len(names))}
        return Labels(names, numbers | {_plain(name): index for index, name in enumerate(names)})
    spellings = {_plain(cell): str(cell).strip() for cell in examples.labels}
    words = [label for label in spellings if isinstance(label, str)]
    if scores or any(isinstance(label, float) and not label.is_integer() for label in spellings):
        return Labels(["score"], {})
    if words and len(words) < len(spellings):
        raise ValueError(
            f"{examples.source} has both numbers and {spellings[words[0]]!r} as labels. "
            "If that is meant, list them all as `labels`."
        )
    if len(spellings) < 2:
        raise ValueError(f"All examples of {examples.source} have the same label.")
    (_, most), *_, (rarest, least) = Counter(map(_plain, examples.labels)).most_common()
    if most == 1 and len(spellings) > COMMON:
        raise ValueError(
            f"Each example of {examples.source} has a label of its own, as ids and notes do. "
            "Give the column of labels as label_column, or if that is meant, list them all as `labels`."
        )
    if least == 1 and most >= COMMON:
        raise ValueError(
            f"Only one example of {examples.source} has the label {spellings[rarest]!r}. "
            "If that is meant, list all labels as `labels`. If it is the column's name, give it as label_column."
        )
    ordered = sorted(spellings)
    names = [f"{label:.0f}" if isinstance(label, float) else spellings[label] for label in ordered]
    return Labels(names, {label: index for index, label in enumerate(ordered)})


def _plain(cell: Any) -> Label:
    """Spreadsheets write 1 as 1.0 or 1,0, and people mix letter cases."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold().replace("\N{MINUS SIGN}", "-")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text
