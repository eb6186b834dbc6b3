"""Products of one 4-bit matrix on a GPU."""

import copy
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness.options import Parser
from benchmarks.harness.report import Row, print_table
from benchmarks.harness.turns import best_seconds, seconds_of
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.kernels.devices import describe, find_device, synchronize
from optimum.intel.neural_compressor.kernels.gpu import launch, ops
from optimum.intel.neural_compressor.kernels.gpu.choice import choose
from optimum.intel.neural_compressor.kernels.gpu.matrix import AtenGpuMatrix, GpuMatrix, TritonMatrix
from optimum.intel.neural_compressor.weight import QuantizedWeight, Rounding, Scheme

Product = Callable[[torch.Tensor], torch.Tensor]
CHOSEN, TRITON, INT4_OP, BFLOAT16 = "Chosen", "Triton alone", "PyTorch's int4 op", "bfloat16"
# Where the int4 op is the chosen kernel, the two differ by the noise of the clock.
NOISE = 0.02


def contestants(weight: QuantizedWeight, total_bytes: int) -> dict[str, list[Any]]:
    """Each has so many copies of the weight that none is in the cache when its turn comes again."""

    def copies(kind: type[GpuMatrix]) -> list[GpuMatrix]:
        return [kind(copy.deepcopy(weight), Rounding.ONCE, False) for _ in range(count)]

    count, floats = math.ceil(total_bytes / weight.words.nbytes), weight.dequantize().bfloat16()
    found: dict[str, list[Any]] = {CHOSEN: [matrix.linear for matrix in copies(GpuMatrix)]}
    if not launch.obstacle(weight.device):
        found[TRITON] = [matrix.linear for matrix in copies(TritonMatrix)]
    if not ops.obstacle(weight):
        found[INT4_OP] = [bare_op(matrix) for matrix in copies(AtenGpuMatrix)]
    return found | {BFLOAT16: [partial(F.linear, weight=floats.clone()) for _ in range(count)]}


def bare_op(matrix: GpuMatrix) -> Product:
    """Without our checks around it."""
    op = ops.ops_for(matrix.held)[0]
    return lambda x: op.run(x, matrix.held)


def as_one_call(products: Sequence[Product], x: torch.Tensor, in_graph: bool) -> Callable[[], None]:
    def call() -> None:
        for product in products:
            product(x)

    call()  # Compiles and chooses.
    if not in_graph:
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def turn(call: Callable[[], None], device: torch.device) -> float:
    synchronize(device)
    return seconds_of(call) + seconds_of(synchronize, device)


def misses(seconds: dict[str, float], rows: int, is_largest: bool) -> list[str]:
    """The least speed of the chosen kernel, against each rival."""
    least = {BFLOAT16: 0.8} if rows >= 512 else {}
    if rows <= 16:
        least = {INT4_OP: 1.0} | ({BFLOAT16: 2.0} if is_largest else {})
    return [
        f"{ratio:g} x {rival}"
        for rival, ratio in least.items()
        if rival not in seconds or seconds[rival] / seconds[CHOSEN] < ratio * (1 - NOISE * (rival == INT4_OP))
    ]


def measure(options: Namespace, device: torch.device, in_graph: bool) -> Iterator[Row]:
    for outputs in options.outputs:
        weight = round_to_nearest(torch.randn(outputs, options.inputs).to(device), Scheme(4, options.group_size, False))
        products = contestants(weight, int(options.megabytes * 1e6))
        for rows in options.rows:
            x = torch.randn(rows, options.inputs).to(device, torch.bfloat16)
            turns = {name: partial(turn, as_one_call(each, x, in_graph), device) for name, each in products.items()}
            seconds = best_seconds(turns, options.rounds)
            yield {
                "Shape": f"{outputs} x {options.inputs}",
                "Rows": str(rows),
                "Kernel": str(choose(products[CHOSEN][0].__self__.held, rows, x.dtype)),
                **{name: f"{seconds[name] / len(each) * 1e6:.1f}" for name, each in products.items()},
                "Missed": ", ".join(misses(seconds, rows, outputs == max(options.outputs))),
            }


def main(arguments: list[str] | None = None) -> int:
    add = (parser := Parser("gpu", rounds=10)).add_argument
    add("--device", default="gpu", help="such as cuda or xpu:1")
    add("--outputs", type=int, nargs="+", default=[4096, 14336], help="of each matrix")
    add("--inputs", type=int, default=4096, help="of all")
    add("--group-size", type=int, default=128, help="asymmetric")
    add("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 512], help="of the inputs")
    add("--megabytes", type=float, default=400, help="of 4-bit weights that take turns")
    add("--eager", action="store_true", help="on CUDA, count the launches too: use no graph")
    options = parser.parse(arguments)
    device = find_device(options.device, "--device")
    in_graph = device.type == "cuda" and not options.eager
    print(f"{describe(device)}, torch {torch.__version__}. Microseconds a product{', in a graph' * in_graph}.")
    print_table(rows := list(measure(options, device, in_graph)))
    return int(any(row["Missed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
