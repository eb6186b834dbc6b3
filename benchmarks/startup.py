"""What installing this package adds to the start of `optimum-cli --help`, and of any Python program.

python -m benchmarks.startup
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.commands import ROOT, run
from benchmarks.machine import cpu_name
from benchmarks.rounds import best_seconds, seconds_of

HELP = "optimum-cli --help"
COMMANDS = (HELP, "python -c pass")
TARGET_SECONDS = 0.2


def make_venv(folder: Path, *packages: str | Path) -> Path:
    """It borrows the other packages from this environment, whose .pth files Python then does not read."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [site] = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip: list[str | Path] = [folder / "bin" / "python", "-m", "pip"]
    run(*pip, "install", "--no-deps", "--ignore-installed", f"optimum=={version('optimum')}", *packages)
    return folder


def output_of(venv: Path, command: str) -> str:
    program, *arguments = command.split()
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output([venv / "bin" / program, *arguments], cwd=venv, env=variables, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--package", type=Path, default=ROOT, help="a wheel, which saves building the checkout")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        venvs = make_venv(Path(folder, "without")), make_venv(Path(folder, "with"), options.package.resolve())
        if ["inc" in output_of(venv, HELP).split() for venv in venvs] != [False, True]:
            sys.exit("Only one of the two environments may have `inc`. Run this from an editable install.")
        keys = [(venv, command) for command in COMMANDS for venv in venvs]
        seconds = best_seconds({key: partial(seconds_of, output_of, *key) for key in keys}, options.rounds)

    print(f"{cpu_name()}, Optimum {version('optimum')}. The best of {options.rounds}.\n")
    print("| | Without, ms | With, ms | Added, ms |\n|---|---:|---:|---:|")
    added = {}
    for command in COMMANDS:
        before, after = (seconds[venv, command] for venv in venvs)
        added[command] = after - before
        print(f"| `{command}` | {before * 1e3:.1f} | {after * 1e3:.1f} | {added[command] * 1e3:.1f} |")
    verdict = "met" if added[HELP] < TARGET_SECONDS else "MISSED"
    print(f"\nTarget, under {TARGET_SECONDS} s added to `{HELP}`: {verdict}.")


if __name__ == "__main__":
    main()
