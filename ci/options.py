"""The command line of `python -m ci`."""

import argparse
from pathlib import Path

from ci import ROOT
from ci.groups import GROUPS


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ci", description="Run Transformers' tests and ours on a device.")
    commands = parser.add_subparsers(dest="command", required=True)
    install = commands.add_parser("install", help="install a PyTorch XPU nightly, and check out Transformers")
    commands.add_parser("install-ours", help="install this package, and leave PyTorch as it is")
    run = commands.add_parser("run", help="run groups of tests, and keep their results")
    check = commands.add_parser("check", help="hold the results against the baselines, and write the tables")
    record = commands.add_parser("record", help="make the results the baselines")

    install.add_argument("--torch", default="", help="such as 2.13.0.dev20260501 (default: the latest nightly)")
    install.add_argument("--transformers", default="", help="a release, branch or commit (default: the latest release)")
    for command in (install, run):
        command.add_argument("--checkout", type=Path, default=ROOT / "build" / "transformers", help="of Transformers")
    for command in (run, check, record):
        command.add_argument("--results", type=Path, default=ROOT / "build" / "results", help="a folder for each group")
        command.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS), help="default: all")
        command.add_argument("--without", nargs="+", choices=list(GROUPS), default=[], help="groups to leave out")
    for command in (check, record):
        command.add_argument("--baselines", type=Path, default=ROOT / "ci" / "baselines", help="one folder a device")
    run.add_argument("--spec", type=Path, default=ROOT / "ci" / "specs" / "xpu.py", help="the device's spec file")
    run.add_argument("--pytest", nargs=argparse.REMAINDER, default=[], help="all that follows goes to pytest")
    check.add_argument("--step-summary", type=Path, help="also add the tables to this file, cut to GitHub's limit")

    options = parser.parse_args(arguments)
    if "groups" in options:
        options.groups = [name for name in dict.fromkeys(options.groups) if name not in options.without]
        if not options.groups:
            parser.error("--without leaves no group")
    return options
