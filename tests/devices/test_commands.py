"""The commands and the benchmark on a GPU."""

import json

import pytest

from benchmarks import gpu as benchmark
from optimum.intel.neural_compressor.algorithms.hessian import Hessian
from optimum.intel.neural_compressor.kernels.gpu.matrix import GpuMatrix
from tests.cli.conftest import inc  # noqa: F401


def test_a_model_writes_its_own_text_there_and_then_answers_and_is_timed_there(gpu, inc, float_folder, monkeypatch):  # noqa: F811
    gathered, used, add, linear = set(), set(), Hessian.add_as_given, GpuMatrix.linear
    monkeypatch.setattr(Hessian, "add_as_given", lambda self, x: (gathered.add(x.device), add(self, x)))
    monkeypatch.setattr("optimum.intel.neural_compressor.evaluation.quick_check.LENGTH", 4)
    text = "--num-samples", 2, "--seq-len", 8
    result = inc("quantize", "-m", float_folder, "-o", "out", "--bits", 4, *text, "--device", gpu)
    assert not result.code and gathered == {gpu}

    monkeypatch.setattr(GpuMatrix, "linear", lambda self, x, bias: (used.add(x.device), linear(self, x, bias))[1])
    result = inc("generate", "-m", "out", "--prompt", "Why", "--max-new-tokens", 2, "--device", gpu)
    assert not result.code and "Prompt:" in result.err and used == {gpu}

    monkeypatch.setattr("optimum.intel.neural_compressor.cli.benchmark.NEW_TOKENS", 2)
    monkeypatch.setattr("optimum.intel.neural_compressor.cli.benchmark.ROUNDS", 1)
    figures = json.loads(inc("benchmark", "-m", "out", "--device", gpu, "--json").out)
    assert figures["kernel"].startswith(str(gpu)) and figures["model"]["decode_tokens_per_second"] > 0


def test_the_benchmark_has_a_row_for_each_case(gpu, capsys):
    sizes = ["--outputs", "64", "--inputs", "128", "--rows", "1", "512", "--megabytes", "0.005", "--rounds", "1"]
    benchmark.main(["--device", str(gpu), *sizes])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| 64 x 128 ")]
    assert [int(row[2]) for row in rows] == [1, 512] and all(float(row[4]) > 0 for row in rows)


@pytest.mark.parametrize(
    ("op", "floats", "rows", "missed"),
    [(1, 2, 16, 0), (0.9, 2, 16, 1), (0.9, 1.9, 1, 2), (0.1, 0.8, 512, 0), (1, 0.7, 512, 1)],
)
def test_the_benchmark_holds_the_chosen_kernel_to_its_targets(op, floats, rows, missed):
    seconds = {benchmark.CHOSEN: 1, benchmark.INT4_OP: op, benchmark.BFLOAT16: floats}
    assert len(benchmark.misses(seconds, rows, is_largest=True)) == missed
