"""The inputs that every engine is given."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Batch = dict[str, list[list[int]]]

BATCH_SIZE = 32
CALIBRATION_SAMPLES = 100
SENTENCES = "Sentences"


@dataclass(frozen=True)
class Case:
    title: str
    batches: list[Batch]
    calls: int  # in one turn, whose median counts
    rounds: int


def read_labelled(path: Path) -> tuple[list[str], list[int]]:
    sentences, labels = [], []
    for number, line in enumerate(path.read_text("utf-8").splitlines(), start=1):
        sentence, _, label = line.rpartition("\t")
        if not (sentence and label.isdecimal()):
            raise ValueError(f"Line {number} of {path} is not a sentence, a tab and a label's number.")
        sentences.append(sentence)
        labels.append(int(label))
    if not sentences:
        raise ValueError(f"{path} is empty.")
    return sentences, labels


def calibration_sentences(path: Path, scored: list[str]) -> list[str]:
    others = sorted(set(read_labelled(path)[0]) - set(scored))
    if not others:
        raise ValueError(f"Every sentence of {path} is also scored: calibrate on others.")
    return random.Random(0).sample(others, min(len(others), CALIBRATION_SAMPLES))


def make_cases(sentences: list[str], tokenizer: Any, rounds: int) -> list[Case]:
    """The fixed shapes are short, so they get more calls and rounds."""
    chunks = (sentences[first : first + BATCH_SIZE] for first in range(0, len(sentences), BATCH_SIZE))
    padded = [dict(tokenizer(chunk, padding=True, truncation=True)) for chunk in chunks]
    return [
        Case("1 x 32", [_full_batch(sentences, tokenizer, 1, 32)], calls=15, rounds=4 * rounds),
        Case("8 x 128", [_full_batch(sentences, tokenizer, 8, 128)], calls=3, rounds=3 * rounds),
        Case(SENTENCES, padded, calls=1, rounds=rounds),
    ]


def _full_batch(sentences: list[str], tokenizer: Any, rows: int, tokens: int) -> Batch:
    """Real text with no padding, which an engine might skip."""
    words = itertools.cycle(" ".join(sentences).split())
    texts = [" ".join(itertools.islice(words, tokens)) for _ in range(rows)]
    return dict(tokenizer(texts, truncation=True, max_length=tokens))
