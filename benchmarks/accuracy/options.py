"""The command line of `benchmarks.accuracy`."""

import argparse
import shlex
from pathlib import Path

from benchmarks.accuracy.auto_round import AutoRound
from benchmarks.accuracy.entry import Entry
from benchmarks.accuracy.llama import LlamaCpp
from benchmarks.accuracy.ours import Ours
from benchmarks.commands import ROOT
from benchmarks.options import at_least, existing_file

ENTRIES = "flags of `optimum-cli inc quantize` such as '--method gptq --bits 4', 'auto-round BITS' or 'llama.cpp TYPE'"


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy", description="Compare quantizers' error on one model. Needs Linux."
    )
    add = parser.add_argument
    add("--model", required=True, help="a float model in safetensors: a name on the Hub, or a folder")
    add("--text", type=existing_file, action="append", required=True, help="text to score on; may be repeated")
    add("--calibration", type=existing_file, required=True, help="text to calibrate on")
    add("--windows", type=at_least(1), default=32, help="calibration windows of 512 tokens (default: %(default)s)")
    add("--entries", type=parse_entry, nargs="+", help=f"each in quotes: {ENTRIES} (default: all that were run before)")
    add("--redo", action="store_true", help="quantize the given entries again")
    add("--llama-quantize", default="llama-quantize", help="llama.cpp's program (default: from PATH)")
    add("--work-dir", type=Path, default=ROOT / "benchmarks" / "work", help="keeps models, scores and peers' venvs")
    options = parser.parse_args(arguments)
    if options.redo and not options.entries:
        parser.error("--redo needs --entries")
    if any(text.read_bytes() == options.calibration.read_bytes() for text in options.text):
        parser.error("--text and --calibration are the same text, which would flatter every method")
    options.work_dir = options.work_dir.resolve()  # Subprocesses start in another folder.
    return options


def parse_entry(text: str) -> Entry:
    try:
        match shlex.split(text):
            case ["auto-round", bits] if bits.isdecimal():
                return AutoRound(int(bits))
            case ["llama.cpp", file_type]:
                return LlamaCpp(file_type.upper())
            case [first, *_] as flags if first.startswith("--"):
                return Ours(tuple(flags))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    raise argparse.ArgumentTypeError(f"{text!r} is not an entry: give {ENTRIES}")
