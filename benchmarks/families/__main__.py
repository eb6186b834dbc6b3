"""The command line."""

import argparse
import logging
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.families import decoders, pretrained
from benchmarks.families.figures import Figure, markdown
from benchmarks.families.shapes import SHAPES
from benchmarks.machine import cpu_name
from benchmarks.options import add_common, at_least

ROWS: dict[str, Callable[[argparse.Namespace], list[Figure]]] = {
    **{name: partial(decoders.run_row, shape) for name, shape in SHAPES.items()},
    **{name: partial(pretrained.run_row, row) for name, row in pretrained.ROWS.items()},
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.families", description="Hold models of several families against their targets."
    )
    add = parser.add_argument
    add("rows", nargs="+", choices=[*ROWS, "all"])
    add("--rounds", type=at_least(1), default=3, help="timed rounds after the warm-up (default: %(default)s)")
    add("--remake", action="store_true", help="quantize ours again, after a change to the conversion")
    add_common(parser)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    for name in ROWS if "all" in options.rows else options.rows:
        if figures := ROWS[name](options):
            print(f"{name} on {cpu_name()}, {options.threads} threads, best of {options.rounds}.\n")
            print(markdown(figures), end="\n\n", flush=True)


if __name__ == "__main__":
    logger = logging.getLogger("benchmarks")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    main()
