"""`optimum-cli inc env`"""

import platform
from argparse import Namespace
from importlib import metadata

import torch

from ..algorithms.rtn import round_to_nearest
from ..kernels import library
from ..kernels.backends import forced_name, pack
from ..kernels.devices import accelerators, describe
from ..kernels.gpu.choice import choose
from ..kernels.gpu.matrix import GpuMatrix
from ..kernels.matrix import BACKEND_VARIABLE, BackendError
from ..kernels.native import native_obstacle
from ..loading.load import load_model, saved_class
from ..runtime import survey
from ..version import __version__
from ..weight import Scheme
from .models import config_of, source_of

PACKAGES = ("torch", "transformers", "optimum", "optimum-intel", "safetensors", "datasets", "triton")
SHOWN_SCHEMES, SHOWN_WIDTH, SHOWN_ROWS = (Scheme(4, 128, False), Scheme(8, -1, True)), 4096, (1, 16, 512)


def kernel_in_use() -> str:
    if (name := forced_name()) not in ("", "native"):
        return f"{name}, as {BACKEND_VARIABLE} says"
    reason = native_obstacle()
    return f"PyTorch's ops, because {reason}" if reason else library.load().isa


def run(args: Namespace) -> None:
    facts = {"optimum-inc": __version__} | {package: _version(package) for package in PACKAGES}
    facts |= {"python": platform.python_version(), "platform": platform.platform()}
    facts["devices"] = ", ".join(["cpu", *map(describe, accelerators())])
    facts["threads"] = str(torch.get_num_threads())
    facts["kernel"] = kernel_in_use()
    if not native_obstacle():
        facts["kernels for this CPU"] = ", ".join(library.load().supported_isas)
    if getattr(args, "model", None) is not None:
        source = source_of(args, args.model)
        facts |= survey.describe(load_model(source.name, saved_class(config_of(source), source), **source.options))
    elif getattr(args, "revision", None) or getattr(args, "trust_remote_code", False):
        raise ValueError("--revision and --trust-remote-code would have no effect without --model.")
    for name, value in facts.items():
        print(f"{name}: {value}", flush=True)
    for device in accelerators()[:1]:
        for scheme in SHOWN_SCHEMES:
            print(f"kernels on {device} for {scheme}: {_choices(device, scheme)}", flush=True)


def _choices(device: torch.device, scheme: Scheme) -> str:
    """For a square layer in bfloat16."""
    values = torch.randn(SHOWN_WIDTH, SHOWN_WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    try:
        matrix = pack(round_to_nearest(values, scheme))
        if not isinstance(matrix, GpuMatrix):
            return matrix.name
        return "; ".join(
            f"{choose(matrix.held, rows, torch.bfloat16)} at {rows} row{'s' * (rows > 1)}" for rows in SHOWN_ROWS
        )
    except BackendError as error:
        return str(error)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
