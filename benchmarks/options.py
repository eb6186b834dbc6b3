"""The command line of `benchmarks.compare`, and what the others share with it."""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.commands import ROOT
from benchmarks.engines import ENGINES


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare", description="Compare CPU engines on one language model. Needs Linux."
    )
    add = parser.add_argument
    add("--model", required=True, help="a float model in safetensors: a name on the Hub, or a folder")
    add("--text", type=existing_file, help="text to measure KL on (default: no KL)")
    add("--calibration", type=existing_file, help="text to calibrate ours on (default: the model writes its own)")
    add("--method", choices=("rtn", "gptq"), default="gptq", help="how ours is quantized (default: %(default)s)")
    add("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES), help="default: all")
    add("--prompt-tokens", type=at_least(1), default=256, help="default: %(default)s")
    add("--new-tokens", type=at_least(2), default=48, help="default: %(default)s")
    add("--rounds", type=at_least(1), default=3, help="timed rounds after the warm-up (default: %(default)s)")
    add("--json", type=Path, help="also write the figures, with every round's, to this file")
    add_common(parser)
    return parser.parse_args(arguments)


def add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threads", type=at_least(1), default=torch.get_num_threads(), help="default: %(default)s")
    add(
        "--work-dir",
        type=lambda text: Path(text).resolve(),  # Subprocesses start in another folder.
        default=ROOT / "benchmarks" / "work",
        help="keeps converted models and peers' venvs",
    )
    add("--convert-only", action="store_true", help="install the peers and convert the models, but measure nothing")


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text} is too few: use {minimum} or more")
        return int(text)

    return integer
