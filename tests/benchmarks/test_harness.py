import re
import sys

import pytest

from benchmarks import BENCHMARKS
from benchmarks.harness.cache import cached
from benchmarks.harness.engines import fastest
from benchmarks.harness.report import print_table
from benchmarks.harness.turns import best_seconds, take_turns
from benchmarks.harness.worker import ROOT, Worker


def test_the_list_names_every_benchmark_and_nothing_else():
    folder = ROOT / "benchmarks"
    files = [file for pattern in ("[!_]*.py", "*/*.py") for file in folder.glob(pattern)]
    runnable = [file.relative_to(folder) for file in files if re.search(r"^def main\(", file.read_text(), re.M)]
    assert {".".join(file.with_suffix("").parts).removesuffix(".__main__") for file in runnable} == set(BENCHMARKS)


def test_all_take_one_turn_in_each_round_and_the_warm_up_does_not_count():
    clock = iter(range(6))
    assert take_turns({"a": clock.__next__, "b": clock.__next__}, rounds=2) == {"a": [2, 4], "b": [3, 5]}


def test_each_part_counts_at_its_best_round():
    parts = iter([{"x": 0, "y": 0}, {"x": 6, "y": 18}, {"x": 7, "y": 16}])
    found = best_seconds({"parts": parts.__next__, "plain": iter([0, 3, 2]).__next__}, rounds=2)
    assert found == {"parts": {"x": 6, "y": 16}, "plain": 2}


def test_each_engine_counts_at_its_best_setting():
    assert fastest({("a", "x"): 3, ("a", "y"): 2, ("b", "x"): 5}) == {"a": ("a", "y"), "b": ("b", "x")}


def test_a_table_keeps_any_text_in_its_cell_and_leaves_missing_cells_empty(printed):
    print("A line before it.")
    print_table([{"Name": "a|[bold]b\n:cat:"}, {"Name": "c " * 200, "KL": "0.1"}])
    assert printed() == [{"Name": "a|[bold]b :cat:", "KL": ""}, {"Name": "c " * 199 + "c", "KL": "0.1"}]


def test_a_failed_conversion_leaves_nothing_and_a_finished_one_is_reused(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cached(tmp_path / "model", fail)
    assert not list(tmp_path.iterdir())
    cached(tmp_path / "model", lambda folder: (folder / "whole").touch())
    assert [path.name for path in cached(tmp_path / "model", fail).iterdir()] == ["whole"]


def test_a_worker_that_dies_is_named_with_the_call():
    worker = Worker(sys.executable, "missing.Engine", {})
    with pytest.raises(RuntimeError, match=r"missing\.Engine ended with status 1 during `load`"):
        worker.call("load")
    worker.close()
