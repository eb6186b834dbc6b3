"""`optimum-cli inc env`"""

import platform
from argparse import Namespace
from importlib import metadata

import torch

from ..kernels import library
from ..kernels.native import native_obstacle
from ..version import __version__

PACKAGES = ("torch", "transformers", "optimum", "optimum-intel", "safetensors", "datasets")


def kernel_in_use() -> str:
    reason = native_obstacle()
    return f"PyTorch's ops, because {reason}" if reason else library.load().isa


def run(args: Namespace) -> None:
    facts = {"optimum-inc": __version__} | {package: _version(package) for package in PACKAGES}
    facts |= {"python": platform.python_version(), "platform": platform.platform()}
    others = [name for name in ("cuda", "xpu") if getattr(torch, name).is_available()]
    facts["devices"] = ", ".join(["cpu", *(f"{name} (not used)" for name in others)])
    facts["threads"] = str(torch.get_num_threads())
    facts["kernel"] = kernel_in_use()
    if not native_obstacle():
        facts["kernels for this CPU"] = ", ".join(library.load().supported_isas)
    for name, value in facts.items():
        print(f"{name}: {value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
