"""The inside of a worker that holds one classifier. Each loader imports what only its own venv has."""

import importlib
import statistics
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.encoders.cases import Batch
from benchmarks.server import serve

# Gives the model for a shape of input.
Models = Callable[[torch.Size], Any]


def _float32(folder: str, threads: int) -> Models:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    return lambda shape: model


def _ours(folder: str, threads: int) -> Models:
    from optimum.intel.neural_compressor import INCModelForSequenceClassification

    model = INCModelForSequenceClassification.from_pretrained(folder)
    return lambda shape: model


def _openvino(folder: str, threads: int, static_shapes: bool = False) -> Models:
    model_class = importlib.import_module("optimum.intel.openvino").OVModelForSequenceClassification

    @cache
    def compiled(*shape: int) -> Any:
        config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        model = model_class.from_pretrained(folder, compile=False, ov_config=config)
        if shape:
            model.reshape(*shape)
        model.compile()
        return model

    return lambda shape: compiled(*shape) if static_shapes else compiled()


# With the packages whose versions are reported.
LOADERS: dict[str, tuple[Callable[..., Models], list[str]]] = {
    "float32": (_float32, ["torch", "transformers"]),
    "ours": (_ours, ["optimum-inc"]),
    "openvino": (_openvino, ["openvino", "nncf", "optimum-intel"]),
}


class Server:
    def __init__(self, loader: str) -> None:
        self.loader, self.packages = LOADERS[loader]

    def load(self, folder: str, threads: int, **options: Any) -> list[str]:
        torch.set_num_threads(threads)
        self.models = self.loader(folder, threads, **options)
        return [f"{package} {version(package)}" for package in self.packages]

    @torch.inference_mode()
    def classify(self, batch: Batch, calls: int) -> dict[str, Any]:
        inputs = {name: torch.tensor(rows) for name, rows in batch.items()}
        model, seconds = self.models(inputs["input_ids"].shape), []
        for _ in range(calls):
            start = time.perf_counter()
            logits = model(**inputs).logits
            seconds.append(time.perf_counter() - start)
        return {"seconds": statistics.median(seconds), "labels": logits.argmax(-1).tolist()}


if __name__ == "__main__":
    serve(Server)
