"""A live teacher: whether it suits the student, and its forward pass."""

import inspect
from typing import Any

import torch

from ...data.tokenizer import tokenizer_beside
from ..technique import Inputs, TrainingRun

LABELS = ("labels", "start_positions", "end_positions")


class Teacher:
    def __init__(self, model: Any, student: Any, run: TrainingRun) -> None:
        if not set(model.parameters()).isdisjoint(p for p in student.parameters() if p.requires_grad):
            raise ValueError("The teacher shares weights with the student, so it would change too: give it a copy.")
        _check_vocabulary(model, student, run.tokenizer)
        device = run.args.device
        self.model = model.eval() if next(model.parameters()).device == device else model.eval().to(device)
        self.dtype = torch.bfloat16 if run.args.bf16 else torch.float16 if run.args.fp16 else None
        parameters = inspect.signature(model.forward).parameters
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.accepted = parameters.keys() - (() if is_seq2seq else LABELS)  # A decoder's inputs come from the labels.
        self.options = {"use_cache": False} if "use_cache" in parameters else {}

    def __call__(self, inputs: Inputs) -> Any:
        device = next(self.model.parameters()).device
        given = {name: value for name, value in inputs.items() if name in self.accepted}
        given = {name: value.to(device) if torch.is_tensor(value) else value for name, value in given.items()}
        with torch.no_grad(), torch.autocast(device.type, self.dtype, enabled=self.dtype is not None):
            return self.model(**given | self.options)


def check_labels(teacher: Any, student: Any) -> None:
    """Names count only where both models have real ones."""
    theirs, ours = (
        [
            str(name).lower()
            for _, name in sorted((getattr(getattr(model, "config", None), "id2label", None) or {}).items())
        ]
        for model in (teacher, student)
    )
    are_named = all(any(not name.removeprefix("label_").isdigit() for name in names) for names in (theirs, ours))
    if theirs and ours and (len(theirs) != len(ours) or (are_named and theirs != ours)):
        raise ValueError(f"The teacher has the labels {theirs}, and the student {ours}: they must be the same.")


def _check_vocabulary(teacher: Any, student: Any, tokenizer: Any) -> None:
    theirs, ours = (getattr(getattr(model, "config", None), "vocab_size", None) for model in (teacher, student))
    advice = "Both read the same token ids, so choose a teacher with the student's tokenizer"
    if theirs and ours and theirs != ours:
        raise ValueError(f"The teacher has a vocabulary of {theirs} tokens, and the student of {ours}. {advice}.")
    own = tokenizer_beside(teacher, local_files_only=True) if hasattr(tokenizer, "get_vocab") else None
    if own is not None:
        known = {index: token for token, index in own.get_vocab().items()}
        for token, index in tokenizer.get_vocab().items():
            if known.get(index, token) != token:
                raise ValueError(
                    f"Token {index} is {known[index]!r} in the teacher's vocabulary, and {token!r} in the student's. "
                    f"{advice}."
                )
