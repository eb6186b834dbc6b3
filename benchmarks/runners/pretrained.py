"""Times any `PreTrainedModel` through `generate`."""

import time

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from benchmarks.runners.base import Timing


class TokenClock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]  # `generate` streams the prompt first.


class PretrainedRunner:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.eval()
        # The checkpoint's own settings may sample, penalise repeats or stop early.
        self.model.generation_config = GenerationConfig(do_sample=False)

    @torch.inference_mode()
    def generate(self, prompt: list[int], new_tokens: int) -> Timing:
        ids = torch.tensor([prompt])
        clock = TokenClock()
        start = time.perf_counter()
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock
        )
        return Timing(clock.times[0] - start, clock.times[-1] - clock.times[0], output.shape[1] - len(prompt))

    @torch.inference_mode()
    def logits(self, tokens: list[int]) -> np.ndarray:
        return self.model(torch.tensor([tokens])).logits[0].float().numpy()

    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.model.buffers()))

    def version(self) -> str:
        return f"torch {torch.__version__}"
