"""Transformers with every linear layer, the head too, on PyTorch's own int4 op."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.runners import pretrained

GROUP_SIZE = 64
WEIGHTS_NAME = "int4.safetensors"


def round_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pairs of codes `[outputs, inputs / 2]`, and scales and offsets `[groups, outputs, 2]`.

    A weight is (code - 8) * scale + offset.
    """
    groups = weight.float().unflatten(1, (-1, GROUP_SIZE))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-8)
    codes = ((groups - low) / scales).round().to(torch.uint8).flatten(1)
    scales_and_offsets = torch.cat((scales, low + 8 * scales), dim=-1).transpose(0, 1).contiguous()
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales_and_offsets


def convert(source: Path, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tensors = model.state_dict()
    for name, layer in model.named_modules():
        # The op takes no other shapes, so those layers stay in float.
        if isinstance(layer, torch.nn.Linear) and layer.in_features % GROUP_SIZE == 0 and layer.out_features % 16 == 0:
            tensors[f"{name}.codes"], tensors[f"{name}.scales_and_offsets"] = round_weight(
                tensors.pop(f"{name}.weight")
            )
    # Tied tensors share memory, which safetensors refuses.
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / WEIGHTS_NAME)
    model.config.save_pretrained(folder)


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


class CausalLM(pretrained.CausalLM):
    def load(self, folder: Path, **options: Any) -> Any:
        dtype = getattr(torch, options["activations"])
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
        stored = load_file(folder / WEIGHTS_NAME)
        tensors = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
        del stored
        for name, layer in list(model.named_modules()):
            if f"{name}.codes" in tensors:
                codes, scales_and_offsets = tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scales_and_offsets")
                model.set_submodule(name, Int4Linear(codes, scales_and_offsets, layer.bias))
        model.load_state_dict(tensors, assign=True)
        return model
