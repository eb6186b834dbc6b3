"""One large matrix on our kernels, beside the memory bandwidth and float32.

python -m benchmarks.matrix --bits 4 5 6
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.bandwidth import read_bandwidth
from optimum.intel.neural_compressor.kernels import library
from optimum.intel.neural_compressor.kernels.backends import pack
from optimum.intel.neural_compressor.weight import BITS, QuantizedWeight, Scheme, word_count

INPUTS, OUTPUTS = 4096, 16384
# The products of each width go through this many bytes of different weights in turn, so that none is in a cache.
TOTAL_BYTES = 600 << 20


def random_weight(scheme: Scheme) -> QuantizedWeight:
    words = torch.randint(-(2**31), 2**31 - 1, (OUTPUTS, word_count(INPUTS, scheme.bits)), dtype=torch.int32)
    scales = torch.rand(OUTPUTS, scheme.groups(INPUTS)).half()
    return QuantizedWeight(scheme, INPUTS, words, scales, torch.ones(scales.shape, dtype=torch.uint8))


def seconds_each(products: list[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor) -> float:
    start = time.perf_counter()
    for product in products:
        product(x)
    return (time.perf_counter() - start) / len(products)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", choices=BITS, default=[4])
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    matrices = {}
    for bits in options.bits:
        weight = random_weight(Scheme(bits, options.group_size, symmetric=False))
        matrices[bits] = [pack(weight) for _ in range(TOTAL_BYTES // weight.words.nbytes)]
    floats = [partial(torch.nn.functional.linear, weight=weight.dequantize())]

    bandwidth, theirs = 0.0, dict.fromkeys(options.rows, torch.inf)
    ours = {(rows, bits): torch.inf for rows in options.rows for bits in matrices}
    for _ in range(options.rounds):
        bandwidth = max(bandwidth, read_bandwidth(rounds=1))
        for rows in options.rows:
            x = torch.randn(rows, INPUTS)
            for bits, copies in matrices.items():
                products = [matrix.linear for matrix in copies[: 600 // rows + 1]]
                ours[rows, bits] = min(ours[rows, bits], seconds_each(products, x))  # type: ignore[arg-type]
            theirs[rows] = min(theirs[rows], seconds_each(floats, x))  # type: ignore[arg-type]

    print(f"{OUTPUTS} x {INPUTS}, group size {options.group_size}, asymmetric.")
    print(f"{library.load().isa}, {torch.get_num_threads()} threads. Memory reads at {bandwidth / 1e9:.1f} GB/s.\n")
    print("| Rows | Bits | GB/s | Share of the bandwidth | Billion operations a second | Against float32 |")
    print("|---|---|---|---|---|---|")
    for (rows, bits), seconds in ours.items():
        read, rate = matrices[bits][0].nbytes / seconds, 2 * rows * INPUTS * OUTPUTS / seconds
        figures = f"{read / 1e9:.1f} | {read / bandwidth:.0%} | {rate / 1e9:.0f} | {theirs[rows] / seconds:.1f} x"
        print(f"| {rows} | {bits} | {figures} |")


if __name__ == "__main__":
    main()
