"""Two venvs, which differ only in this package."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.harness.options import Parser
from benchmarks.harness.report import machine, print_table
from benchmarks.harness.turns import best_seconds, seconds_of
from benchmarks.harness.venvs import run
from benchmarks.harness.worker import ROOT

HELP = "optimum-cli --help"
COMMANDS = (HELP, "python -c pass")
TARGET_MS = 200


def make_venv(folder: Path, *packages: str | Path) -> Path:
    """It borrows the other packages from this environment, whose .pth files Python then does not read."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [site] = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "bin" / "python", "-m", "pip"]
    run(*pip, "install", "--no-deps", "--ignore-installed", f"optimum=={version('optimum')}", *packages)
    return folder


def output_of(venv: Path, command: str) -> str:
    program, *arguments = command.split()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    return subprocess.check_output([venv / "bin" / program, *arguments], cwd=venv, env=variables, text=True)


def main(arguments: list[str] | None = None) -> None:
    parser = Parser("startup", rounds=15)
    parser.add_argument("--package", type=Path, default=ROOT, help="a wheel, which saves building the checkout")
    options = parser.parse(arguments)
    with tempfile.TemporaryDirectory() as folder:
        venvs = make_venv(Path(folder, "without")), make_venv(Path(folder, "with"), options.package.resolve())
        if ["inc" in output_of(venv, HELP).split() for venv in venvs] != [False, True]:
            sys.exit("Only one of the two environments may have `inc`. Run this from an editable install.")
        keys = [(venv, command) for command in COMMANDS for venv in venvs]
        seconds = best_seconds({key: partial(seconds_of, output_of, *key) for key in keys}, options.rounds)
    times = {command: [1e3 * seconds[venv, command] for venv in venvs] for command in COMMANDS}
    print(f"{machine()}, Optimum {version('optimum')}. The best of {options.rounds}.")
    print_table(
        {"Command": name, "Without, ms": f"{old:.1f}", "With, ms": f"{new:.1f}", "Added, ms": f"{new - old:.1f}"}
        for name, (old, new) in times.items()
    )
    verdict = "met" if times[HELP][1] - times[HELP][0] < TARGET_MS else "missed"
    print(f"The target, under {TARGET_MS} ms added to `{HELP}`, is {verdict}.")


if __name__ == "__main__":
    main()
