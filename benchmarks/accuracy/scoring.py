"""Scores models on a text, against float log-probabilities that are computed once."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.accuracy.entry import Job, load_float
from benchmarks.harness.cache import cached, digest
from benchmarks.harness.divergence import SCORED, read_windows


@dataclass(frozen=True)
class Score:
    kl: float
    perplexity: float


class Text:
    def __init__(self, job: Job, path: Path) -> None:
        self.job, self.name = job, path.name
        self.windows = torch.tensor(read_windows(job.source, path))
        self.key = digest(self.windows.numpy().tobytes())

    def score_float(self) -> Score:
        return self._cached_score(self.reference(), self._expected)

    def score(self, folder: Path, load: Callable[[], Any]) -> Score:
        """The model in `folder` is loaded only if it has no score on this text yet."""
        return self._cached_score(folder, lambda index: _log_probabilities(load(), self.windows[index]))

    def reference(self) -> Path:
        def write(folder: Path) -> None:
            model = load_float(self.job.source)
            for index, window in enumerate(self.windows):
                save_file({"log_probabilities": _log_probabilities(model, window)}, folder / f"{index}.safetensors")

        return cached(self.job.cache / f"reference-{self.key}", write)

    def _expected(self, index: int) -> torch.Tensor:
        return load_file(self.reference() / f"{index}.safetensors")["log_probabilities"]

    def _cached_score(self, model_folder: Path, predict: Callable[[int], torch.Tensor]) -> Score:
        def write(folder: Path) -> None:
            kl = loss = 0.0
            for index, window in enumerate(self.windows):
                expected, actual = self._expected(index), predict(index)
                kl += (expected.exp() * (expected - actual)).sum(dim=-1).mean().item()
                loss -= actual.gather(1, window[1:][SCORED, None]).mean().item()
            score = Score(kl / len(self.windows), math.exp(loss / len(self.windows)))
            (folder / "score.json").write_text(json.dumps(asdict(score)))

        return Score(**json.loads((cached(model_folder / f"score-{self.key}", write) / "score.json").read_text()))


@torch.inference_mode()
def _log_probabilities(model: Any, window: torch.Tensor) -> torch.Tensor:
    """[scored positions, vocabulary]"""
    count = SCORED.stop - SCORED.start
    logits = model(window[None, : SCORED.stop], logits_to_keep=count, use_cache=False).logits
    return logits[0, -count:].float().log_softmax(dim=-1)
