"""Has a language model ask about each passage, since a text file has no questions."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.harness.cache import cached, digest

WRITER = "google/flan-t5-small"
PROMPT = "{}\n\nAsk a question about this article."


def write_questions(passages: list[str], work_dir: Path) -> list[str]:
    def write(folder: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(WRITER)
        model = AutoModelForSeq2SeqLM.from_pretrained(WRITER, dtype=torch.float32)
        questions = []
        for first in range(0, len(passages), 8):
            batch = tokenizer(list(map(PROMPT.format, passages[first : first + 8])), padding=True, return_tensors="pt")
            questions += tokenizer.batch_decode(model.generate(**batch, max_new_tokens=32), skip_special_tokens=True)
        (folder / "questions.json").write_text(json.dumps(questions, indent=0))

    folder = cached(work_dir / "questions" / digest(json.dumps([PROMPT, passages])), write)
    return json.loads((folder / "questions.json").read_text())
