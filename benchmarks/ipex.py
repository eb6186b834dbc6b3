"""Products of one 4-bit matrix, with IPEX at its best setting."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.harness.options import Parser
from benchmarks.harness.report import machine, print_table, progress
from benchmarks.harness.turns import best_seconds, seconds_each, seconds_of
from optimum.intel.neural_compressor.algorithms.rtn import round_to_nearest
from optimum.intel.neural_compressor.kernels import library
from optimum.intel.neural_compressor.kernels.ipex import (
    PACKAGE,
    cpu_qconfig,
    four_bit_layer,
    has_cpu_kernels,
    import_obstacle,
)
from optimum.intel.neural_compressor.kernels.native import NativeMatrix
from optimum.intel.neural_compressor.weight import QuantizedWeight, Rounding, Scheme

Product = Callable[[torch.Tensor], torch.Tensor]
TRIAL_OUTPUTS = 512  # Settings are tried on a slice, since some are a hundred times slower than others.
TOLERANCE = 0.03


class Setting(NamedTuple):
    mode: str  # IPEX's `lowp_mode`.
    dtype: torch.dtype  # Of the inputs.
    cached: bool = False  # For many rows, IPEX then keeps the weight a second time, in int8 or bfloat16.

    def __str__(self) -> str:
        return f"{self.mode}, {str(self.dtype).removeprefix('torch.')}{', cached' * self.cached}"


SETTINGS = [
    Setting(mode, dtype, cached)
    for mode in ("NONE", "FP16", "BF16", "INT8")
    for dtype in (torch.float32, torch.bfloat16)
    for cached in ((False, True) if mode in ("BF16", "INT8") else (False,))
]


def their_layer(ipex: Any, weight: QuantizedWeight, setting: Setting) -> Product:
    qconfig = cpu_qconfig(ipex, setting.mode)
    qconfig.set_global(qconfig.global_qconfig._replace(cache_weight_for_large_batch=setting.cached))
    return four_bit_layer(ipex, weight, torch.float32, qconfig)


def their_float_layer(ipex: Any, weight: QuantizedWeight, rows: int) -> Product:
    layer = torch.nn.Linear(weight.inputs, weight.outputs, bias=False)
    layer.weight.copy_(weight.dequantize())
    sample = torch.ones(rows, weight.inputs)
    return ipex.optimize(torch.nn.Sequential(layer).eval(), inplace=True, sample_input=sample)


def is_right(product: Product, weight: QuantizedWeight, x: torch.Tensor) -> bool:
    expected = x.float() @ weight.dequantize().T
    return bool((product(x) - expected).norm() < TOLERANCE * expected.norm())


def fastest_setting(ipex: Any, weight: QuantizedWeight, x: torch.Tensor) -> Setting:
    part, turns = weight.select(slice(TRIAL_OUTPUTS)), {}
    for setting in SETTINGS:
        layer, given = their_layer(ipex, part, setting), x.to(setting.dtype)
        try:
            if is_right(layer, part, given):
                turns[setting] = partial(seconds_of, layer, given)
            else:
                progress(f"IPEX is wrong at {len(x)} rows with {setting}.")
        except RuntimeError as error:
            progress(f"IPEX fails at {len(x)} rows with {setting}: {error}")
    seconds = best_seconds(turns, rounds=3)
    return min(seconds, key=seconds.__getitem__)


def compare(
    ipex: Any, weight: QuantizedWeight, rows: int, total_bytes: int, rounds: int
) -> tuple[Setting, list[float]]:
    """The seconds of ours, of IPEX's 4 bits, and of IPEX's float32."""
    x = torch.randn(rows, weight.inputs)
    setting = fastest_setting(ipex, weight, x)
    entrants: list[tuple[Callable[[], Product], torch.Tensor, int]] = [
        (lambda: NativeMatrix(weight, Rounding.ONCE, False).linear, x, 1),
        (partial(their_layer, ipex, weight, setting), x.to(setting.dtype), 1),
        (partial(their_float_layer, ipex, weight, rows), x, 8),
    ]
    turns = []
    for make, given, width in entrants:
        copies = [make() for _ in range(1 + total_bytes // (width * weight.words.nbytes))]
        if not is_right(copies[0], weight, given):
            raise RuntimeError(f"{copies[0]} gives wrong results.")
        turns.append(partial(seconds_each, copies, given))
    return setting, list(best_seconds(dict(enumerate(turns)), rounds).values())


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    add = (parser := Parser("ipex", rounds=3)).add_argument
    add("--size", type=int, default=4096, help="inputs, and outputs")
    add("--group-size", type=int, default=128, help="of 4 bits")
    add("--rows", type=int, nargs="+", default=[1, 128], help="of the inputs")
    add("--megabytes", type=int, default=400, help="of copies taken in turn, to leave the caches")
    options = parser.parse(arguments)
    if reason := import_obstacle("cpu"):
        parser.error(reason)
    ipex, values, table, wins = importlib.import_module(PACKAGE), torch.randn(options.size, options.size), [], []
    for rows, symmetric in itertools.product(options.rows, (False, True)):
        weight = round_to_nearest(values, Scheme(4, options.group_size, symmetric))
        setting, (ours, packed, floats) = compare(ipex, weight, rows, options.megabytes << 20, options.rounds)
        row = {"Rows": str(rows), "Weights": f"{'a' * (not symmetric)}symmetric", "Ours, ms": f"{ours * 1e3:.2f}"}
        row |= {"IPEX, ms": f"{packed * 1e3:.1f}", "Its best setting": str(setting)}
        table += [row | {"Ours against it": f"{packed / ours:.1f} x", "Against its float32": f"{floats / ours:.1f} x"}]
        wins.append(ours < packed)
    theirs = "its tuned kernels" if has_cpu_kernels(ipex) else "its reference code: this CPU lacks AVX512-FP16"
    print(f"{options.size} x {options.size}, 4 bits in groups of {options.group_size}. {machine()}.")
    print(f"We run {library.load().isa}, and IPEX runs {theirs}.")
    print_table(table)
    print(f"The target, to be faster than IPEX at every number of rows, is {'met' if all(wins) else 'missed'}.")


if __name__ == "__main__":
    main()
