"""What the tests run on: the device, the system and the installed packages."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ci import ROOT, Refusal

PACKAGES = ("torch", "torchvision", "torchaudio", "transformers", "accelerate", "datasets", "pytest", "optimum-inc")
# Only those that steer the device or the tests, since others may hold credentials.
VARIABLES = ("ZE_", "SYCL_", "ONEAPI_", "CUDA_VISIBLE_", "PYTORCH_", "OPTIMUM_INC_", "RUN_SLOW", "PYTEST_ADDOPTS")


@dataclass(frozen=True)
class Environment:
    device: str
    models: list[str]
    gpu_ids: list[str]
    packages: dict[str, str]

    @classmethod
    def probe(cls, spec: Path) -> "Environment":
        """Refuses a device that doesn't work, on which most tests would be skipped and none would fail."""
        probe = subprocess.run([sys.executable, ROOT / "ci" / "probe.py", spec], capture_output=True, text=True)
        if probe.returncode:
            cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
            raise Refusal(f"The device of {spec} can't be used: {cause}")
        device, models = json.loads(probe.stdout.splitlines()[-1])
        return cls(device, models, gpu_ids(), installed_packages())

    def facts(self) -> dict[str, str]:
        return {
            "Device": self.device,
            "Models": ", ".join(self.models) or platform.machine(),
            "GPU ids": ", ".join(self.gpu_ids) or "none",
            "System": platform.platform(),
            "Python": platform.python_version(),
            **{name: version for name, version in self.packages.items() if name in PACKAGES or "triton" in name},
            **{name: value for name, value in sorted(os.environ.items()) if name.startswith(VARIABLES)},
        }

    def save(self, folder: Path) -> None:
        (folder / "packages.txt").write_text("".join(f"{name}=={version}\n" for name, version in self.packages.items()))
        (folder / "gpu-ids.txt").write_text("".join(f"{line}\n" for line in self.gpu_ids))


def installed_packages() -> dict[str, str]:
    names = {distribution.name for distribution in metadata.distributions()}
    return {name.lower().replace("_", "-"): metadata.version(name) for name in sorted(names, key=str.lower)}


def gpu_ids(drm: Path = Path("/sys/class/drm")) -> list[str]:
    """Each render node with its PCI vendor and device, such as `renderD128 0x8086:0x0bda`."""
    return [
        f"{vendor.parent.parent.name} {vendor.read_text().strip()}:{vendor.with_name('device').read_text().strip()}"
        for vendor in sorted(drm.glob("renderD*/device/vendor"))
    ]
