import pytest
import torch

from benchmarks.conversion.cache import cached
from benchmarks.conversion.torch_int4 import round_weight
from benchmarks.runners.torch_int4 import Int4Linear


def test_a_failed_conversion_leaves_nothing_and_a_finished_one_is_reused(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cached(tmp_path / "model", fail)
    assert not list(tmp_path.iterdir())
    cached(tmp_path / "model", lambda folder: (folder / "whole").touch())
    assert [path.name for path in cached(tmp_path / "model", fail).iterdir()] == ["whole"]


def test_pytorchs_op_reads_back_each_weight_within_half_a_step():
    weight = torch.rand(64, 128, generator=torch.Generator().manual_seed(0)) - 0.3
    layer = Int4Linear(*round_weight(weight), bias=None)
    torch.testing.assert_close(layer(torch.eye(128)).T, weight, atol=0.5 / 15, rtol=0)
