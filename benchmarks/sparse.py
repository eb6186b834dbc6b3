"""Sparse against dense int8."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness.options import Parser
from benchmarks.harness.report import Row, machine, print_table
from benchmarks.harness.turns import seconds_of, take_turns
from optimum.intel.neural_compressor import INCModelForSequenceClassification
from optimum.intel.neural_compressor.kernels import library
from optimum.intel.neural_compressor.kernels.int8 import Int8Matrix
from optimum.intel.neural_compressor.kernels.sparse import BLOCK_OUTPUTS, SparseMatrix
from optimum.intel.neural_compressor.weight import WHOLE_ROW, QuantizedWeight, Rounding, Scheme

INPUTS, OUTPUTS = 768, 3072
COPIES = 12  # As many as a model has, so that none stays in a core's cache.
DENSITIES, ROWS, SHAPES = (0.1, 0.2, 0.3, 0.5), (1, 32, 128, 1024), ((1, 32), (1, 128), (8, 128))


def median_seconds(contestants: Sequence[Sequence[Callable[..., object]]], x: torch.Tensor, rounds: int) -> list[float]:
    """Each makes all of its calls in a turn."""

    def turn(calls: Sequence[Callable[..., object]]) -> list[float]:
        return [seconds_of(call, x) for call in calls]

    found = take_turns({index: partial(turn, calls) for index, calls in enumerate(contestants)}, rounds)
    return [statistics.median(itertools.chain(*seconds)) for seconds in found.values()]


def compare_matrices(rounds: int) -> Iterator[Row]:
    scheme = Scheme(8, WHOLE_ROW, symmetric=True)
    for density in DENSITIES:
        kept = (torch.rand(OUTPUTS // BLOCK_OUTPUTS, INPUTS) < density).repeat_interleave(BLOCK_OUTPUTS, dim=0)
        codes = torch.randint(256, kept.shape).where(kept, scheme.middle_code)
        weight = QuantizedWeight.from_codes(scheme, codes, torch.rand(OUTPUTS, 1), None)
        kinds = [
            [kind(weight, Rounding.TOKEN, False).linear for _ in range(COPIES)] for kind in (Int8Matrix, SparseMatrix)
        ]
        seconds = {rows: median_seconds(kinds, torch.randn(rows, INPUTS), rounds) for rows in ROWS}
        speeds = {f"Rows: {rows:,}": f"{dense / sparse:.1f} x" for rows, (dense, sparse) in seconds.items()}
        yield {"Blocks left": f"{density:.0%}"} | speeds


@torch.no_grad()
def compare_models(folders: list[str], rounds: int) -> Iterator[Row]:
    models = [INCModelForSequenceClassification.from_pretrained(folder) for folder in folders]
    print("In memory:", " and ".join(f"{model.get_memory_footprint() / 1e6:.1f} MB" for model in models))
    for shape in SHAPES:
        ids = torch.randint(1, models[0].config.vocab_size, shape)
        dense, pruned = median_seconds([[model] * 5 for model in models], ids, rounds)
        times = {"Dense, ms": f"{dense * 1e3:.1f}", "Pruned, ms": f"{pruned * 1e3:.1f}"}
        yield {"Batch x tokens": f"{shape[0]} x {shape[1]}", **times, "Speed": f"{dense / pruned:.2f} x"}


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("sparse", rounds=5)
    parser.add_argument("--models", nargs=2, metavar=("DENSE", "PRUNED"), help="two int8 text classifiers")
    options = parser.parse(arguments)
    print(f"{machine()}, {library.load().isa}.")
    print_table(compare_models(options.models, options.rounds) if options.models else compare_matrices(options.rounds))


if __name__ == "__main__":
    main()
