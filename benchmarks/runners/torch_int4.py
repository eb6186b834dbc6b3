"""Transformers with every linear layer, the head too, on PyTorch's own int4 op."""

from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.conversion.torch_int4 import GROUP_SIZE, WEIGHTS_NAME
from benchmarks.runners.pretrained import PretrainedRunner


class Int4Linear(torch.nn.Module):
    def __init__(self, codes: torch.Tensor, scales_and_offsets: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        # The op's order of bytes depends on the CPU, so the file holds plain pairs of codes.
        unpacked = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(1).int()
        self.packed = torch.nn.Buffer(torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpacked, 1), persistent=False)
        self.scales_and_offsets = torch.nn.Buffer(scales_and_offsets, persistent=False)
        self.bias = bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        outputs = torch.ops.aten._weight_int4pack_mm_for_cpu(rows, self.packed, GROUP_SIZE, self.scales_and_offsets)
        outputs = outputs.view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


def load(folder: Path, threads: int, context: int, activations: str) -> PretrainedRunner:
    torch.set_num_threads(threads)
    dtype = getattr(torch, activations)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in load_file(folder / WEIGHTS_NAME).items()
    }
    for name, layer in list(model.named_modules()):
        if f"{name}.codes" in tensors:
            codes, scales_and_offsets = tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scales_and_offsets")
            model.set_submodule(name, Int4Linear(codes, scales_and_offsets, layer.bias))
    model.load_state_dict(tensors, assign=True)
    return PretrainedRunner(model)
