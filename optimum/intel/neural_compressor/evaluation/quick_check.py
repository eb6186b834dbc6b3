"""A language model's error against float, in the few seconds after quantizing, for its model card."""

import os
from typing import Any

from transformers import GenerationMixin

from ..checkpoint.card import ERROR_FIGURES, add_to_card
from ..data.tokenizer import within_context
from ..data.written import SCORING_SEED, write_windows
from .divergence import measure_divergence

# Enough for a first impression. `optimum-cli inc evaluate` takes more.
WINDOWS, LENGTH = 8, 64


def is_language_model(model_class: Any, config: Any) -> bool:
    reads_text = getattr(model_class, "main_input_name", None) == "input_ids"
    return reads_text and issubclass(model_class, GenerationMixin) and not config.is_encoder_decoder


def note_error(model: Any, reference: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    """In the card of `folder`, where `model` is saved, and in those of its later saves."""
    # The float model would take minutes to write. Perplexity would favour the writer, so it is left out.
    windows = write_windows(model, tokenizer, WINDOWS, within_context(LENGTH, model), SCORING_SEED, "compare on")
    error = measure_divergence(model, reference, windows)
    model.hf_quantizer.notes = {"error": {name: getattr(error, name) for name in ERROR_FIGURES}}
    add_to_card(folder, **model.hf_quantizer.notes)
