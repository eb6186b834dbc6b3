"""What each kind of model is timed on. A workload is made from a model and its folder, and returns seconds by part."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoFeatureExtractor, AutoProcessor, AutoTokenizer

from benchmarks.runners.pretrained import TokenClock

Turn = Callable[[], dict[str, float]]

NEW_TOKENS = 48
GREEDY = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
SAMPLE_RATE = 16_000
ENCODER_CALLS = 9
WHOLE, FIRST_TOKEN, DECODE = "whole", "first token", "decode"


def sound() -> np.ndarray:
    """Ten seconds of noise. The number of tokens is forced, so what is heard does not change the work."""
    return np.random.default_rng(0).normal(0, 0.1, 10 * SAMPLE_RATE).astype(np.float32)


def check_length(tokens: int) -> None:
    if tokens != NEW_TOKENS:
        raise RuntimeError(f"The model made {tokens} tokens instead of {NEW_TOKENS}.")


def encode(model: Any, folder: str) -> Turn:
    inputs = _text(folder, 32)

    def call() -> float:
        start = time.perf_counter()
        model(**inputs)
        return time.perf_counter() - start

    return lambda: {WHOLE: statistics.median(call() for _ in range(ENCODER_CALLS))}


def translate(model: Any, folder: str) -> Turn:
    return _generating(model, _text(folder, 64))


def transcribe(model: Any, folder: str) -> Turn:
    features = AutoFeatureExtractor.from_pretrained(folder)(sound(), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return _generating(model, dict(features) | {"language": "en", "task": "transcribe"})


def describe(model: Any, folder: str) -> Turn:
    """One image, which is not split into tiles."""
    processor = AutoProcessor.from_pretrained(folder)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(512, 512, 3), dtype=np.uint8))
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    return _generating(model, processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt"))


def _text(folder: str, tokens: int) -> Any:
    words = "The river rose through the night, and by morning the lower fields were under water. " * tokens
    return AutoTokenizer.from_pretrained(folder)(words, truncation=True, max_length=tokens, return_tensors="pt")


def _generating(model: Any, inputs: Any) -> Turn:
    def turn() -> dict[str, float]:
        clock, start = TokenClock(), time.perf_counter()
        model.generate(**inputs, **GREEDY, streamer=clock)
        whole, times = time.perf_counter() - start, clock.times
        check_length(len(times))
        return {WHOLE: whole, FIRST_TOKEN: times[0] - start, DECODE: (times[-1] - times[0]) / (NEW_TOKENS - 1)}

    return turn
