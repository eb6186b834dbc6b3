"""That `make sanitize` can fail."""

import multiprocessing
import os

import pytest
import torch

from optimum.intel.neural_compressor.kernels import memory
from optimum.intel.neural_compressor.kernels.native import NativeMatrix
from optimum.intel.neural_compressor.weight import Scheme
from tests.weights import random_weight


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("extra", "offset", "report"), [(-1, 0, "heap-buffer-overflow"), (1, 1, "misaligned address")])
def test_a_weight_that_is_a_byte_short_or_off_is_reported(extra, offset, report, pytestconfig, monkeypatch, tmp_path):
    if not pytestconfig.pluginmanager.has_plugin("tests.sanitize"):
        pytest.skip("needs make sanitize")

    def multiply():
        os.dup2(os.open(tmp_path / "report", os.O_WRONLY | os.O_CREAT), 2)
        NativeMatrix(random_weight(Scheme(4, 32, False), 32, 64), True, False).linear(torch.ones(1, 64))

    monkeypatch.setattr(memory, "allocate", lambda size: torch.zeros(size + extra, dtype=torch.uint8)[offset:])
    (child := multiprocessing.get_context("fork").Process(target=multiply, daemon=True)).start()
    child.join(120)
    assert child.exitcode == 1 and report in (tmp_path / "report").read_text()
