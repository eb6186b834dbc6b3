"""OpenVINO GenAI."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.runners.base import Timing


class OpenVINORunner:
    def __init__(self, folder: Path, threads: int, paged_attention: bool) -> None:
        self.folder = folder
        self.properties = {"INFERENCE_NUM_THREADS": threads}
        backend: dict[str, Any]
        if paged_attention:
            scheduler = openvino_genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = 2**31  # As in the default pipeline: a prompt is never split.
            backend = {"scheduler_config": scheduler}
        else:
            backend = {"ATTENTION_BACKEND": "SDPA"}
        self.pipeline = openvino_genai.LLMPipeline(str(folder), "CPU", **self.properties, **backend)

    def generate(self, prompt: list[int], new_tokens: int) -> Timing:
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        result = self.pipeline.generate(openvino.Tensor(np.array([prompt], dtype=np.int64)), config)
        # Its own clock, in milliseconds: a Python streamer would add a thread that competes with inference.
        first = result.perf_metrics.get_ttft().mean
        total = result.perf_metrics.get_generate_duration().mean
        return Timing(first / 1000, (total - first) / 1000, len(result.tokens[0]))

    @cached_property
    def scorer(self) -> openvino.InferRequest:
        """The same graph on the same runtime, since the pipeline gives out no logits."""
        model = openvino.Core().compile_model(self.folder / "openvino_model.xml", "CPU", self.properties)
        return model.create_infer_request()

    def logits(self, tokens: list[int]) -> np.ndarray:
        ids = np.array([tokens], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens), dtype=np.int64)[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        names = [port.any_name for port in self.scorer.model_inputs]
        self.scorer.reset_state()
        return self.scorer.infer({name: inputs[name] for name in names})["logits"][0]

    def tensor_bytes(self) -> int:
        return (self.folder / "openvino_model.bin").stat().st_size

    def version(self) -> str:
        return f"openvino-genai {openvino_genai.__version__.split('-')[0]}"


def load(folder: Path, threads: int, context: int, paged_attention: bool) -> OpenVINORunner:
    return OpenVINORunner(folder, threads, paged_attention)
