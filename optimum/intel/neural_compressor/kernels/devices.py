"""The devices of this machine."""

import os
from typing import Any

import torch

CPU = torch.device("cpu")


def accelerators() -> list[torch.device]:
    """Not Apple's: with no kernel there, "auto" would leave the CPU for something slower."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if not kind or kind.type == "mps":
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def find_device(given: Any, argument: str = "device") -> torch.device:
    """With its index. "auto" is a GPU, if there is one. Raises ValueError if there is no such device."""
    if given is None or str(given).partition(":")[0] == "cpu":
        return CPU
    present = accelerators()
    if given == "auto":
        return find_device("gpu") if present else CPU
    kind, _, index = ("", "", str(given)) if type(given) is int else str(given).partition(":")
    if present and kind in ("", "gpu", present[0].type):
        if not index:  # Under torchrun, each process takes a GPU of its own.
            return present[int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index())) % len(present)]
        if index.isdigit() and int(index) < len(present):
            return present[int(index)]
    cause = f"this machine has {', '.join(map(str, [CPU, *present]))}"
    if kind in ("cuda", "xpu") and not torch.accelerator.current_accelerator():
        cause = f"torch {torch.__version__} was built without {kind.upper()}"
    if kind == "mps":
        cause = "optimum-inc has no kernels for Apple's GPUs, so name the device 'cpu'"
    raise ValueError(f"{argument}={str(given)!r} is not available: {cause}.")


def describe(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else str(device)


def synchronize(device: torch.device) -> None:
    """Waits until the device has done what it was given."""
    torch.get_device_module(device).synchronize(device)
