"""The commands of `python -m ci`. Each returns its exit status."""

import subprocess
import sys
from argparse import Namespace

from ci import ROOT, Refusal
from ci.baseline import Baseline, Verdict, baseline_path
from ci.environment import Environment
from ci.groups import GROUPS
from ci.install import install_beside_torch, install_transformers
from ci.options import parse
from ci.results import Result
from ci.running import run_group
from ci.summary import STEP_TABLE_BYTES, summary

PROBLEMS_SHOWN = 20


def install(options: Namespace) -> int:
    install_transformers(options.torch, options.transformers, options.checkout)
    return 0


def install_ours(options: Namespace) -> int:
    install_beside_torch("--editable", f"{ROOT}[peft]")
    return 0


def run(options: Namespace) -> int:
    groups = [GROUPS[name] for name in options.groups]
    if not all(group.ours for group in groups) and not (options.checkout / "tests").is_dir():
        raise Refusal(f"{options.checkout} has no tests folder: give --checkout a checkout of Transformers.")
    environment = Environment.probe(options.spec)
    for group in groups:
        say(f"{group.name}: the log is {options.results / group.name / 'pytest.log'}")
        root = ROOT if group.ours else options.checkout
        run_group(group, root, options.spec, environment, options.results, options.pytest)
    return 0


def check(options: Namespace) -> int:
    verdicts = [Verdict.read(name, options.results, options.baselines) for name in options.groups]
    options.results.mkdir(parents=True, exist_ok=True)
    (options.results / "summary.md").write_text(summary(verdicts), encoding="utf-8")
    if options.step_summary:
        with options.step_summary.open("a", encoding="utf-8") as file:
            file.write(summary(verdicts, STEP_TABLE_BYTES))
    for verdict in verdicts:
        say(f"{verdict.group}: {verdict.describe()}")
        list_problems(verdict.problems())
    say(f"The tables are in {options.results / 'summary.md'}")
    return int(any(verdict.problems() for verdict in verdicts))


def record(options: Namespace) -> int:
    status = 0
    for name in options.groups:
        result = Result.read(options.results / name)
        if result and result.run.absent:
            say(f"{name}: not in this version")
        elif result and not result.defects():
            baseline, path = Baseline.of(result), baseline_path(options.baselines, name, result)
            baseline.save(path)
            say(f"{name}: {baseline.failed} failures recorded in {path}")
        else:
            status = 1
            say(f"{name}: NOT RECORDED")
            list_problems(result.defects() if result else [("not run", "the group left no result")])
    return status


def list_problems(problems: list[tuple[str, str]]) -> None:
    for kind, detail in problems[:PROBLEMS_SHOWN]:
        say(f"  {kind}: {detail}")
    if len(problems) > PROBLEMS_SHOWN:
        say(f"  and {len(problems) - PROBLEMS_SHOWN} more")


def say(text: str) -> None:
    # GitHub's runner obeys `::` at the start of a line, and `##[` anywhere in one.
    print("".join(letter if letter.isprintable() else " " for letter in text).replace("##[", "## ["), flush=True)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    commands = {"install": install, "install-ours": install_ours, "run": run, "check": check, "record": record}
    try:
        return commands[options.command](options)
    except (Refusal, subprocess.CalledProcessError) as error:
        say(f"error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
