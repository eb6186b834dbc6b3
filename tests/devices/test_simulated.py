import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_tests_that_need_a_gpu_pass_on_a_simulated_one(device):
    if device.type != "cpu":
        pytest.skip("they run on this device")
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch can't have a device written in Python")
    env = os.environ | {"TRANSFORMERS_TEST_DEVICE_SPEC": str(HERE / "simulated.py"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE]
    result = subprocess.run(command, env=env, cwd=HERE.parents[1], capture_output=True, text=True)
    assert result.returncode == 0 and int(re.findall(r"(\d+) passed", result.stdout)[-1]) > 30, result.stdout[-9000:]
