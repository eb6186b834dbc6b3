"""The table of engines, and how each one's model is made."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from benchmarks import venvs
from benchmarks.commands import run
from benchmarks.conversion.cache import cached, digest
from benchmarks.results import DEFAULT_SETTING
from optimum.intel import neural_compressor as inc

AVX2_ONLY = {
    "OPTIMUM_INC_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


@dataclass(frozen=True)
class Job:
    source: Path  # the float checkpoint
    cache: Path  # holds this checkpoint's conversions
    calibration: list[str]
    remake: bool  # ours

    def folder(self, name: str) -> Path:
        return self.cache / f"{name}-{digest(json.dumps(self.calibration).encode())}"


def _openvino(job: Job, python: Path) -> Path:
    def write(folder: Path) -> None:
        (sentences := folder / "calibration.json").write_text(json.dumps(job.calibration))
        run(python, "-m", "benchmarks.conversion.openvino_int8", job.source, sentences, folder)

    return cached(job.folder("openvino-int8"), write)


def _ours(approach: str, job: Job, python: Path) -> Path:
    def write(folder: Path) -> None:
        model = AutoModelForSequenceClassification.from_pretrained(job.source, dtype=torch.float32)
        data = {}
        if approach == "static":
            tokenizer = AutoTokenizer.from_pretrained(job.source)
            data["calibration_dataset"] = Dataset.from_dict(dict(tokenizer(job.calibration, truncation=True)))
            data["data_collator"] = DataCollatorWithPadding(tokenizer)
        inc.INCQuantizer.from_pretrained(model).quantize(inc.PostTrainingQuantConfig(approach=approach), folder, **data)

    return cached(job.folder(f"ours-{approach}"), write, job.remake)


@dataclass(frozen=True)
class Engine:
    title: str
    loader: str  # a key of `benchmarks.encoders.server.LOADERS`
    convert: Callable[[Job, Path], Path]
    python: Callable[[Path], Path] = venvs.current
    # Options for the loader, by name. The fastest counts, for each case apart.
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: {DEFAULT_SETTING: {}})


ENGINES = {
    "float32": Engine("Transformers, float32", "float32", lambda job, python: job.source),
    "openvino": Engine(
        "OpenVINO, static int8",
        "openvino",
        _openvino,
        venvs.openvino,
        {"dynamic shapes": {}, "static shapes": {"static_shapes": True}},
    ),
    "ours-dynamic": Engine("optimum-inc, dynamic int8", "ours", partial(_ours, "dynamic")),
    "ours-static": Engine("optimum-inc, static int8", "ours", partial(_ours, "static")),
}
