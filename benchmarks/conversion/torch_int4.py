"""Rounds every linear layer to the nearest of 16 levels, in the terms of PyTorch's int4 op."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

GROUP_SIZE = 64
WEIGHTS_NAME = "int4.safetensors"


def round_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return pairs of codes `[outputs, inputs / 2]`, and scales and offsets `[groups, outputs, 2]`.

    A weight is (code - 8) * scale + offset.
    """
    groups = weight.float().unflatten(1, (-1, GROUP_SIZE))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scales = ((high - low) / 15).clamp(min=1e-8)
    codes = ((groups - low) / scales).round().to(torch.uint8).flatten(1)
    scales_and_offsets = torch.cat((scales, low + 8 * scales), dim=-1).transpose(0, 1).contiguous()
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales_and_offsets


def write_int4(source: Path, folder: Path) -> None:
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
