"""OpenVINO GenAI."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from benchmarks.runners.base import GREEDY, NEW_TOKENS, WHOLE, LanguageModel, Runner, Seconds, parts, sound


class CausalLM(LanguageModel):
    packages = ("openvino-genai",)

    def __init__(self, folder: Path, threads: int, context: int, vocabulary: int, paged_attention: bool) -> None:
        super().__init__(vocabulary)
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

    def generate(self, prompt: list[int], new_tokens: int) -> Seconds:
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        result = self.pipeline.generate(openvino.Tensor(np.array([prompt], dtype=np.int64)), config)
        # Its own clock, in milliseconds: a Python streamer would add a thread that competes with inference.
        first = result.perf_metrics.get_ttft().mean
        total = result.perf_metrics.get_generate_duration().mean
        return parts(first / 1000, total / 1000, len(result.tokens[0]), new_tokens)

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


class Whisper(Runner):
    packages = CausalLM.packages

    def __init__(self, folder: Path, threads: int, head: str) -> None:
        self.pipeline = openvino_genai.WhisperPipeline(str(folder), "CPU", INFERENCE_NUM_THREADS=threads)
        self.samples = sound().tolist()

    def transcribe(self) -> Seconds:
        result = self.pipeline.generate(self.samples, language="<|en|>", task="transcribe", ignore_eos=True, **GREEDY)
        metrics = result.perf_metrics
        # The others are given the spectrogram.
        milliseconds = metrics.get_generate_duration().mean - metrics.get_features_extraction_duration().mean
        return {WHOLE: parts(0, milliseconds / 1000, metrics.get_num_generated_tokens(), NEW_TOKENS)[WHOLE]}
