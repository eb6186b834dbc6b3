"""The block-sparse int8 kernel beside the dense one: on one matrix, or in a pruned classifier beside a dense one.

python -m benchmarks.sparse
python -m benchmarks.sparse --models DENSE_FOLDER PRUNED_FOLDER
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from optimum.intel.neural_compressor.kernels import library
from optimum.intel.neural_compressor.kernels.int8 import Int8Matrix
from optimum.intel.neural_compressor.kernels.sparse import BLOCK_OUTPUTS, SparseMatrix
from optimum.intel.neural_compressor.modeling import INCModelForSequenceClassification
from optimum.intel.neural_compressor.weight import WHOLE_ROW, QuantizedWeight, Rounding, Scheme

INPUTS, OUTPUTS = 768, 3072
COPIES = 12  # As many as a model has, so that none stays in a core's cache.
DENSITIES, ROWS, SHAPES = (0.1, 0.2, 0.3, 0.5), (1, 32, 128, 1024), ((1, 32), (1, 128), (8, 128))


def median_seconds(contestants: Sequence[Sequence[Callable[[], object]]], rounds: int) -> list[float]:
    """The contestants take turns, and each makes all of its calls in a turn."""
    seconds: list[list[float]] = [[] for _ in contestants]
    for _ in range(rounds):
        for calls, own in zip(contestants, seconds, strict=True):
            for call in calls:
                start = time.perf_counter()
                call()
                own.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def compare_matrices(rounds: int) -> None:
    print("| Blocks left |", " | ".join(f"{rows:,} row{'s' * (rows > 1)}" for rows in ROWS), "|")
    print("|---" * (1 + len(ROWS)) + "|")
    scheme = Scheme(8, WHOLE_ROW, symmetric=True)
    for density in DENSITIES:
        kept = (torch.rand(OUTPUTS // BLOCK_OUTPUTS, INPUTS) < density).repeat_interleave(BLOCK_OUTPUTS, dim=0)
        codes = torch.randint(256, kept.shape).where(kept, scheme.middle_code)
        weight = QuantizedWeight.from_codes(scheme, codes, torch.rand(OUTPUTS, 1), None)
        kinds = [[kind(weight, Rounding.TOKEN, False) for _ in range(COPIES)] for kind in (Int8Matrix, SparseMatrix)]
        cells = []
        for x in (torch.randn(rows, INPUTS) for rows in ROWS):
            dense, sparse = median_seconds([[partial(each.linear, x) for each in kind] for kind in kinds], rounds)
            cells.append(f"{dense / sparse:.1f} x")
        print(f"| {density:.0%} |", " | ".join(cells), "|")


@torch.no_grad()
def compare_models(folders: list[str], rounds: int) -> None:
    models = [INCModelForSequenceClassification.from_pretrained(folder) for folder in folders]
    print("In memory:", " and ".join(f"{model.get_memory_footprint() / 1e6:.1f} MB" for model in models))
    print("| Batch x tokens | Dense, ms | Pruned, ms | Speed |\n|---|---|---|---|")
    for shape in SHAPES:
        ids = torch.randint(1, models[0].config.vocab_size, shape)
        dense, pruned = median_seconds([[partial(model, ids)] * 5 for model in models], rounds)
        print(f"| {shape[0]} x {shape[1]} | {dense * 1e3:.1f} | {pruned * 1e3:.1f} | {dense / pruned:.2f} x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, metavar=("DENSE", "PRUNED"), help="two int8 text classifiers")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{library.load().isa}, {torch.get_num_threads()} threads.")
    if options.models:
        compare_models(options.models, options.rounds)
    else:
        compare_matrices(options.rounds)


if __name__ == "__main__":
    main()
