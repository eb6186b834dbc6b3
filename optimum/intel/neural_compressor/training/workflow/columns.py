"""Which columns hold the texts and the label. They are named, conventional or the only ones left, and never guessed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...data.columns import TEXT_NAMES, find_column, is_filled, is_prose, listed, named, plain_name, words

LABEL_NAMES = ("label", "labels")
# Beside a third column, any of these may as well describe the text or its source.
LABEL_HINTS = ("target", "class", "category", "sentiment", "score")
CONVENTIONAL_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "sentence"), ("question1", "question2")),
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b")),
    *(("text",), ("sentence",)),
)
# Ids, pandas' index, and the label spelt out.
BOOKKEEPING = re.compile(r"(.*[ _])?id|idx|index|unnamed: \d+|__index_level_\d+__|label[ _](text|name)")
SAMPLE_ROWS = 1000

Cells = Mapping[Any, list[Any]]


@dataclass(frozen=True)
class Columns:
    texts: list[Any]  # One, or two.
    label: Any
    unused: list[Any]
    has_header: bool

    @property
    def names(self) -> list[Any]:
        """Those that mean the same in another file, as numbers don't."""
        return [*self.texts, self.label, *self.unused] if self.has_header else []

    def __str__(self) -> str:
        parts = [] if self.has_header else ["no header"]
        parts.append(f"text from {' and '.join(map(repr, self.texts))}")
        parts += [] if self.label is None else [f"label from {self.label!r}"]
        return ", ".join(parts) + (f"; not used: {listed(self.unused)}" if self.unused else "")


def choose_columns(
    rows: Sequence[Mapping[Any, Any]],
    text_columns: Sequence[Any] | None,
    label_column: Any,
    needs_label: bool,
    earlier: Columns | None = None,
) -> Columns:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = {name: found[:SAMPLE_ROWS] for name in names if (found := _filled_cells(rows, name))}
    has_header = not all(str(name).isdigit() for name in names)
    if not (needs_label or has_header) and len(cells) == len(text_columns or [None]) == 1:
        return Columns(list(cells), None, [], has_header)

    texts = [_given(names, "text_columns", name) for name in text_columns or ()]
    label = _given(names, "label_column", label_column) if label_column and needs_label else None
    if label_column and not needs_label and has_header:
        label = find_column(names, label_column)
    if earlier and earlier.has_header:
        same = [find_column(names, name) for name in earlier.texts]
        texts = texts or ([] if None in same else same)
        label = find_column(names, earlier.label) if label is None and earlier.label is not None else label
    if label is None and (conventional := named([name for name in names if name not in texts], *LABEL_NAMES)):
        label = _only_label(conventional, names) if needs_label else conventional[0]

    # Under a header, a first column without a name is pandas' index.
    others = {
        name: found
        for name, found in cells.items()
        if name != label and not (has_header and (BOOKKEEPING.fullmatch(plain_name(name)) or name == names[0] == "1"))
    }
    if not texts and (usual := _conventional_texts([name for name in names if name != label], others)) is not None:
        texts = usual or _only_text(others, may_hold_label=label is None and (needs_label or not has_header))
    if not texts or len(texts) > 2:
        raise ValueError(f"it is not clear which of {listed(names)} hold the text. Give one or two as text_columns.")
    if label in texts:
        raise ValueError(f"the column {label!r} can't be both a text and the label.")
    if needs_label and label is None:
        label = _only_label([name for name in others if name not in texts], names)
    label = label if needs_label else None
    return Columns(texts, label, [name for name in cells if name not in (*texts, label)], has_header)


def _filled_cells(rows: Sequence[Mapping[Any, Any]], name: Any) -> list[Any]:
    return [cell for row in rows if is_filled(cell := row.get(name))]


def _given(names: list[Any], key: str, wanted: Any) -> Any:
    if (name := find_column(names, wanted)) is None:
        raise ValueError(f"{key} names {wanted!r}, but the columns are {listed(names)}.")
    return name


def _only_label(candidates: list[Any], names: list[Any]) -> Any:
    if len(candidates) != 1:
        raise ValueError(f"it is not clear which of {listed(names)} holds the label. Give it as label_column.")
    return candidates[0]


def _conventional_texts(names: list[Any], others: Cells) -> list[Any] | None:
    """None if several conventions are met, and empty if none is."""
    met = [each for each in CONVENTIONAL_TEXTS if all(named(names, name) for name in each)]
    if met:  # Pairs come first.
        texts = [name for each in met[0] for name in named(names, each)]
        return texts if len(texts) == len(met[0]) and all(set(each) <= set(met[0]) for each in met) else None
    # A `prompt` or a `content` is often only one of the texts.
    prose = [name for name, cells in others.items() if is_prose(cells)]
    return prose if len(prose) == 1 and named(prose, *TEXT_NAMES) else []


def _only_text(others: Cells, may_hold_label: bool) -> list[Any]:
    """The only column with words, or of two columns the one that can't be the label."""
    worded = [name for name, cells in others.items() if any(map(words, cells))]
    if len(worded) == len(others) == 2:
        if len(hinted := named(worded, *LABEL_HINTS)) == 1:
            return [name for name in worded if name not in hinted]
        if may_hold_label:
            return [text for text, label in (worded, worded[::-1]) if _is_label_of(others[label], others[text])]
    return worded if len(worded) == 1 else []


def _is_label_of(labels: list[Any], texts: list[Any]) -> bool:
    """Labels repeat more than texts, or are single words beside sentences. They are never longer or more varied."""
    (label_words, label_kinds), (text_words, text_kinds) = (
        (sum(map(words, cells)) / len(cells), len(set(map(str, cells)))) for cells in (labels, texts)
    )
    is_less = label_words <= text_words and label_kinds <= text_kinds
    return is_less and (label_kinds < text_kinds or (is_prose(texts) and not is_prose(labels)))
