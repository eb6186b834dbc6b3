"""The command line."""

from functools import partial

from benchmarks.families import decoders, pretrained
from benchmarks.families.shapes import SHAPES
from benchmarks.harness.options import Parser
from benchmarks.harness.report import machine, print_table

ROWS = {name: partial(decoders.measure, shape) for name, shape in SHAPES.items()}
ROWS |= {name: partial(pretrained.measure, family) for name, family in pretrained.FAMILIES.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("families", rounds=3, converts=True)
    parser.add_argument("rows", nargs="+", choices=[*ROWS, "all"])
    options = parser.parse(arguments)
    for name in ROWS if "all" in options.rows else options.rows:
        if figures := ROWS[name](options):
            print(f"{name} on {machine()}, best of {options.rounds}.")
            print_table(figures)


if __name__ == "__main__":
    main()
