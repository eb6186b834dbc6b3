"""A checked request, in the one spelling that the rest of the package knows."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..algorithms.gptq import GptqOptions
from ..weight import Rounding, Scheme


@dataclass(frozen=True)
class Calibration:
    dataset: Any  # None: the model writes its own text.
    column: str | None
    samples: int
    length: int
    batch_size: int
    seed: int
    sequential: bool  # Each layer of a block sees the earlier ones already quantized.
    gptq: GptqOptions


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    embedding_scheme: Scheme | None  # Also the head's. None leaves both float.
    scale_dtype: torch.dtype
    search: bool
    rounding: Rounding
    model_dtype: torch.dtype | None  # None keeps the model's.
    skipped_modules: tuple[str, ...]
    calibration: Calibration | None  # None: round to nearest.
    tokenizer: Any = field(repr=False)
