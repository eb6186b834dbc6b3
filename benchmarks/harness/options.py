"""The command line."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import BENCHMARKS
from benchmarks.harness.worker import ROOT


class Parser(argparse.ArgumentParser):
    """With `rounds` it has the flags of a benchmark that times, and with `converts` of one that keeps models."""

    def __init__(self, name: str, rounds: int | None = None, converts: bool = False) -> None:
        style = argparse.ArgumentDefaultsHelpFormatter
        super().__init__(f"python -m benchmarks.{name}", description=f"{BENCHMARKS[name]}.", formatter_class=style)
        add = self.add_argument
        if rounds:
            add("--rounds", type=at_least(1), default=rounds, help="timed rounds after the warm-up")
            add("--threads", type=at_least(1), default=torch.get_num_threads(), help="for every engine")
        if converts:
            add("--work-dir", type=absolute, default=ROOT / "benchmarks/work", help="keeps models and peers' venvs")
            add("--remake", action="store_true", help="quantize again, after a change to the conversion")
        if rounds and converts:
            add("--convert-only", action="store_true", help="install the peers and convert, but measure nothing")

    def parse(self, arguments: list[str] | None) -> Any:
        options = self.parse_args(arguments)
        if "threads" in options:
            torch.set_num_threads(options.threads)
        torch.manual_seed(0)
        return options


def absolute(text: str) -> Path:
    return Path(text).resolve()  # Subprocesses start in another folder.


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return absolute(text)


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text} is too few: use {minimum} or more")
        return int(text)

    return integer
