"""A text classifier in static int8, through optimum-intel and NNCF."""

import importlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer

from benchmarks.runners.pretrained import Model

intel: Any = importlib.import_module("optimum.intel.openvino")


def convert(source: str, sentences_file: str, folder: str) -> None:
    sentences = json.loads(Path(sentences_file).read_text())
    model = intel.OVModelForSequenceClassification.from_pretrained(source, export=True, compile=False)
    encoded = AutoTokenizer.from_pretrained(source)(sentences, truncation=True)
    dataset = Dataset.from_dict({name: encoded[name] for name in model.input_names})
    config = intel.OVConfig(quantization_config=intel.OVQuantizationConfig(num_samples=len(sentences)))
    intel.OVQuantizer.from_pretrained(model).quantize(dataset, save_directory=folder, ov_config=config)


class Classifier(Model):
    packages = ("openvino", "nncf", "optimum-intel")

    def __init__(self, folder: Path, threads: int, head: str, static_shapes: bool) -> None:
        @cache
        def compiled(*shape: int) -> Any:
            config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
            model = getattr(intel, f"OVModel{head}").from_pretrained(folder, compile=False, ov_config=config)
            if shape:
                model.reshape(*shape)
            model.compile()
            return model

        torch.set_num_threads(threads)
        self.model = lambda **inputs: compiled(*inputs["input_ids"].shape if static_shapes else ())(**inputs)
