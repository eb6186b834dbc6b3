import random
import string
from types import SimpleNamespace

import pytest
import torch

from benchmarks import compare
from benchmarks.harness.divergence import read_windows
from benchmarks.runners.base import DECODE, FIRST_TOKEN, WHOLE
from benchmarks.runners.torch_int4 import Int4Linear, round_weight
from optimum.intel.neural_compressor import INCModelForCausalLM
from optimum.intel.neural_compressor.evaluation.divergence import measure_divergence


def test_ours_is_compared_with_a_peers_best_setting_in_each_phase():
    seconds = {("peer", "flash"): (0.2, 0.04), ("peer", "plain"): (0.5, 0.03), ("ours", "default"): (0.1, 0.01)}
    rows = compare.speed_rows(
        {each: {FIRST_TOKEN: first, DECODE: step} for each, (first, step) in seconds.items()}, 100
    )
    assert list(rows) == [("peer", "plain"), ("ours", "default")]
    assert list(rows["peer", "plain"].values()) == ["500.0", "33.3", "2.00 x, 3.00 x", "flash, plain"]


def test_a_setting_is_dropped_only_when_it_is_far_slower_than_its_engines_best():
    seconds, closed = {("a", "fast"): 1, ("a", "close"): 2.5, ("a", "slow"): 9, ("b", "slow"): 9}, []
    workers = {
        each: SimpleNamespace(call=lambda *_, own=own: {WHOLE: own}, close=lambda each=each: closed.append(each))
        for each, own in seconds.items()
    }
    compare.drop_hopeless(workers)
    assert closed == list(seconds.keys() - workers.keys()) == [("a", "slow")]


def test_pytorchs_op_reads_back_each_weight_within_half_a_step():
    weight = torch.rand(64, 128, generator=torch.Generator().manual_seed(0)) - 0.3
    layer = Int4Linear(*round_weight(weight), bias=None)
    torch.testing.assert_close(layer(torch.eye(128)).T, weight, atol=0.5 / 15, rtol=0)


@pytest.mark.parametrize(
    "flags", ["--new-tokens 1", "--rounds 0", "--text missing.txt", f"--method rtn --calibration {__file__}"]
)
def test_a_run_that_could_not_finish_is_refused_at_once(flags):
    with pytest.raises(SystemExit):
        compare.main(["--model", "m", *flags.split(maxsplit=3)])


@pytest.mark.slow
def test_an_engine_in_a_worker_is_scored_as_evaluate_scores_it(long_folder, tmp_path, printed):
    (text := tmp_path / "test.txt").write_text("".join(random.Random(0).choices(string.ascii_letters, k=4096)))
    paths = ["--model", str(long_folder), "--text", str(text), "--work-dir", str(tmp_path / "work")]
    compare.main([*paths, "--engines", "ours", "--method", "rtn", "--rounds", "1", "--prompt-tokens", "8"])
    (row,), (folder,) = printed(), tmp_path.glob("work/models/*/ours-*")
    models = map(INCModelForCausalLM.from_pretrained, (folder, long_folder))
    expected = measure_divergence(*models, list(torch.tensor(read_windows(long_folder, text))))
    assert row["Engine"] == "optimum-inc" and float(row["KL"]) == pytest.approx(expected.kl, abs=1e-3)
