"""The device is that of the file in TRANSFORMERS_TEST_DEVICE_SPEC, or else this machine's GPU, or else its CPU."""

import os
import runpy

import pytest

from optimum.intel.neural_compressor.kernels.devices import find_device
from optimum.intel.neural_compressor.kernels.gpu import choice, launch

SPEC = os.environ.get("TRANSFORMERS_TEST_DEVICE_SPEC")
DEVICE = find_device(runpy.run_path(SPEC)["DEVICE_NAME"] if SPEC else "auto", "DEVICE_NAME")


@pytest.fixture
def device():
    choice._chosen.clear()
    return DEVICE


@pytest.fixture
def gpu(device):
    if device.type == "cpu":
        pytest.skip("needs a GPU; without one, test_simulated.py runs it on a simulated device")
    return device


@pytest.fixture
def with_triton(device):
    """The device. On a real GPU, a missing Triton is a failure."""
    if (reason := launch.obstacle(device)) and device.type not in ("cuda", "xpu"):
        pytest.skip(reason)
    return device
