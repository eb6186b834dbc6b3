"""The table of models, and how each is made and loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.tasks import inputs, kinds
from optimum.intel import neural_compressor as inc

# By flag: what lists the items, and its help.
SOURCES: dict[str, tuple[Callable[[Path], Sequence[Any]], str]] = {
    "sentences": (inputs.sentences, "English sentences, one a line; what follows a tab is ignored"),
    "passages": (inputs.passages, "English paragraphs in mixed case, one a line; those of 50 to 199 words are used"),
    "images": (inputs.image_files, "a folder of photographs"),
    "speech": (inputs.wav_files, "a folder of English speech in 16-bit wav files"),
}


@dataclass(frozen=True)
class Task:
    model: str
    head: str  # what follows `AutoModel` and `INCModel` in the names of its classes
    kind: type[kinds.Kind]
    source: str
    batch_size: int
    scored: int = 64
    calibration: int = 32


TASKS = {
    "minilm": Task("sentence-transformers/all-MiniLM-L6-v2", "", kinds.Embedding, "sentences", 32, 512, 100),
    "flan-t5": Task("google/flan-t5-small", "ForSeq2SeqLM", kinds.Translation, "sentences", 8, 32, 16),
    "whisper": Task("openai/whisper-tiny", "ForSpeechSeq2Seq", kinds.Speech, "speech", 1, 24, 8),
    "vit": Task("google/vit-base-patch16-224", "ForImageClassification", kinds.Images, "images", 1),
    "resnet": Task("microsoft/resnet-50", "ForImageClassification", kinds.Images, "images", 1),
    "ner": Task("dslim/bert-base-NER", "ForTokenClassification", kinds.Entities, "passages", 1),
    "squad": Task(
        "distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering", kinds.Questions, "passages", 1, 128
    ),
}


def write_int8(model: Any, approach: str, kind: kinds.Kind, calibration: list[Any], folder: Path) -> None:
    def calibrate(model: Any) -> None:
        for item in calibration:  # One at a time, so that there is no padding.
            kind.answer(model, kind.encode([item]))

    quantizer = inc.INCQuantizer.from_pretrained(model, calibration_fn=calibrate if approach == "static" else None)
    quantizer.quantize(inc.PostTrainingQuantConfig(approach=approach), folder)
