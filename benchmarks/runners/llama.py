"""llama.cpp, through llama-cpp-python."""

import time
from functools import cached_property, partial
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.runners.base import Timing


class LlamaRunner:
    def __init__(self, path: Path, threads: int, context: int, flash_attention: bool) -> None:
        self.open = partial(
            llama_cpp.Llama,
            str(path),
            n_ctx=context,
            n_batch=context,
            n_threads=threads,  # The wrapper's default is half of the CPUs.
            n_threads_batch=threads,
            flash_attn=flash_attention,
            use_mmap=False,  # Q4_0 is repacked at load, and a mapped file would count as a second copy.
            verbose=False,
        )
        self.llama = self.open()

    def generate(self, prompt: list[int], new_tokens: int) -> Timing:
        # Not `Llama.generate`: it reuses prefixes, and its chain of samplers is slower than an argmax.
        self.llama.reset()
        start = time.perf_counter()
        pending, times = prompt, []
        for _ in range(new_tokens):
            self.llama.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, shape=(self.llama.n_vocab(),)).argmax())]
            times.append(time.perf_counter())
        return Timing(times[0] - start, times[-1] - times[0], len(times))

    @cached_property
    def scorer(self) -> llama_cpp.Llama:
        """A second instance, since keeping every position's logits would slow the timed prompts."""
        return self.open(logits_all=True)

    def logits(self, tokens: list[int]) -> np.ndarray:
        self.scorer.reset()
        self.scorer.eval(tokens)
        return self.scorer.scores[: len(tokens)]

    def tensor_bytes(self) -> int:
        return llama_cpp.llama_model_size(self.llama.model)

    def version(self) -> str:
        return f"llama-cpp-python {llama_cpp.__version__}"


def load(folder: Path, threads: int, context: int, flash_attention: bool) -> LlamaRunner:
    (path,) = folder.glob("*.gguf")
    return LlamaRunner(path, threads, context, flash_attention)
