"""llama.cpp's importance matrix, gathered by Transformers: `llama-imatrix` takes hours in a build without AVX2."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from optimum.intel.neural_compressor.checkpoint.gguf.families import family_of
from optimum.intel.neural_compressor.checkpoint.gguf.tensors import gguf_name
from optimum.intel.neural_compressor.checkpoint.gguf.writer import finish


@torch.inference_mode()
def write_importance(model: Any, windows: torch.Tensor, dataset: str, path: Path) -> None:
    """For each linear layer of the blocks, the sums of its squared inputs. `llama-imatrix` leaves the head out too."""
    family = family_of(model.config)
    layers = {
        layer: gguf_name(family, model.config, f"{name}.weight")
        for name, layer in model.model.named_modules(prefix="model")
        if isinstance(layer, torch.nn.Linear)
    }
    sums = {layer: torch.zeros(1, layer.in_features) for layer in layers}

    def gather(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        sums[layer] += inputs[0].square().sum(dim=(0, 1))

    hooks = [layer.register_forward_pre_hook(gather) for layer in layers]
    for window in windows:
        model.model(window[None], use_cache=False)
    for hook in hooks:
        hook.remove()

    writer = gguf.GGUFWriter(None, family.name)
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", len(windows))
    writer.add_uint32("imatrix.chunk_size", windows.shape[1])
    for layer, name in layers.items():
        writer.add_tensor(f"{name}.in_sum2", sums[layer].numpy())
        writer.add_tensor(f"{name}.counts", np.full((1, 1), windows.numel(), dtype=np.float32))
    finish(writer, path)
