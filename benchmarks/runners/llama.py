"""llama.cpp, through llama-cpp-python."""

import ctypes
import os
import sys
import time
from functools import cached_property, partial
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.runners.base import LanguageModel, Seconds, parts


def convert(f16: str, target: str) -> None:
    """With llama.cpp's own quantizer."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    llama_cpp.llama_backend_init()
    if llama_cpp.llama_model_quantize(os.fsencode(f16), os.fsencode(target), ctypes.byref(params)) != 0:
        sys.exit(f"llama.cpp could not quantize {f16}.")


class Llama(LanguageModel):
    packages = ("llama-cpp-python",)

    def __init__(self, folder: Path, threads: int, context: int, vocabulary: int, flash_attention: bool) -> None:
        super().__init__(vocabulary)
        (path,) = folder.glob("*.gguf")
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

    def generate(self, prompt: list[int], new_tokens: int) -> Seconds:
        # Not `Llama.generate`: it reuses prefixes, and its chain of samplers is slower than an argmax.
        self.llama.reset()
        start = time.perf_counter()
        pending, times = prompt, []
        for _ in range(new_tokens):
            self.llama.eval(pending)
            logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, shape=(self.llama.n_vocab(),)).argmax())]
            times.append(time.perf_counter() - start)
        return parts(times[0], times[-1], len(times), new_tokens)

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
