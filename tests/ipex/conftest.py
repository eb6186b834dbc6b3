"""`make test-ipex` runs these with the real IPEX 2.8. With its build for Intel GPUs, they run on one."""

import pytest

from optimum.intel.neural_compressor.kernels.devices import find_device
from optimum.intel.neural_compressor.kernels.ipex import is_built_for_xpu


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("OPTIMUM_INC_BACKEND", "ipex")
    return find_device("xpu" if is_built_for_xpu() else "cpu")


@pytest.fixture
def cpu(device):
    if device.type != "cpu":
        pytest.skip("needs IPEX's build for the CPU")
    return device
