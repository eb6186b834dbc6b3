"""The inside of a worker that holds one pretrained model. Each engine imports what only its own venv has."""

import importlib
from typing import Any

import torch
import transformers

from benchmarks.families import workloads
from benchmarks.server import serve


def _float32(folder: str, head: str, workload: str, threads: int) -> workloads.Turn:
    auto_class = getattr(transformers, f"AutoModel{head}".replace("Vision2Seq", "ImageTextToText"))
    return getattr(workloads, workload)(auto_class.from_pretrained(folder, dtype=torch.float32), folder)


def _ours(folder: str, head: str, workload: str, threads: int) -> workloads.Turn:
    model_class = getattr(importlib.import_module("optimum.intel.neural_compressor"), f"INCModel{head}")
    return getattr(workloads, workload)(model_class.from_pretrained(folder), folder)


def _openvino_whisper(folder: str, head: str, workload: str, threads: int) -> workloads.Turn:
    pipeline = importlib.import_module("openvino_genai").WhisperPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads)
    samples = workloads.sound().tolist()

    def turn() -> dict[str, float]:
        result = pipeline.generate(samples, language="<|en|>", task="transcribe", ignore_eos=True, **workloads.GREEDY)
        metrics = result.perf_metrics
        workloads.check_length(metrics.get_num_generated_tokens())
        # The others are given the spectrogram.
        milliseconds = metrics.get_generate_duration().mean - metrics.get_features_extraction_duration().mean
        return {workloads.WHOLE: milliseconds / 1000}

    return turn


ENGINES = {"float32": _float32, "ours": _ours, "OpenVINO GenAI": _openvino_whisper}


class Server:
    def __init__(self, engine: str) -> None:
        self.prepare = ENGINES[engine]

    def load(self, threads: int, **model: Any) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        self.workload = self.prepare(threads=threads, **model)

    @torch.inference_mode()
    def turn(self) -> dict[str, float]:
        return self.workload()


if __name__ == "__main__":
    serve(Server)
