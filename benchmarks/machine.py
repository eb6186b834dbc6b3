"""What the figures were measured on."""

import platform
import re
from pathlib import Path

import torch


def cpu_name() -> str:
    name = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
