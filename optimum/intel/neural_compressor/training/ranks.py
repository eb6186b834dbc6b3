"""Tensors that several processes hold: in pieces under FSDP, or a copy each."""

from typing import Any

import torch
import torch.distributed as dist


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def placed_like(values: torch.Tensor, tensor: Any) -> torch.Tensor:
    """`values` is whole, and the same on every rank."""
    if not is_sharded(tensor):
        return values.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)


def average_(tensor: torch.Tensor) -> torch.Tensor:
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


def from_first_rank_(tensor: torch.Tensor) -> torch.Tensor:
    if dist.is_available() and dist.is_initialized():
        dist.broadcast(tensor, 0)
    return tensor
