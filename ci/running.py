"""Runs one group's pytest, and leaves all that it says in the group's folder."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ci import ROOT, Refusal
from ci.environment import Environment
from ci.groups import Group
from ci.results import EVENTS, RUN, Run

# Transformers imports the value of TRANSFORMERS_TEST_DEVICE_SPEC as a module, so it can't have a folder in it.
SPEC = "spec.py"


def run_group(
    group: Group, root: Path, spec: Path, environment: Environment, results: Path, extra: Sequence[str] = ()
) -> None:
    """`root` holds the group's tests: Transformers' checkout, or this repository."""
    root, folder = root.resolve(), results.resolve() / group.name
    empty_folder(folder)
    paths = group.paths(root)
    run = Run(environment.device, environment.facts(), [*group.arguments, *extra], absent=group.optional and not paths)
    run.save(folder)
    environment.save(folder)
    if run.absent:
        return

    command = [sys.executable, "-m", "pytest", "-rsf", f"--make-reports={group.name}", f"--rootdir={root}"]
    command += ["--continue-on-collection-errors", "-p", "record_outcomes", f"--record-outcomes={folder / EVENTS}"]
    if not (root / "conftest.py").is_file():
        command += ["-p", "make_reports"]
    command += [*run.arguments, *(paths or [group.pattern])]  # With no path at all, pytest would run everything.
    search = [str(ROOT / "ci" / "plugins"), str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, "TRANSFORMERS_TEST_DEVICE_SPEC": SPEC, "PYTHONPATH": os.pathsep.join(search)}

    with tempfile.TemporaryDirectory() as scratch, (folder / "pytest.log").open("wb") as log:
        start = Path(scratch) if group.ours else root  # Transformers' tests read their fixtures by relative paths.
        (start / SPEC).write_bytes(spec.read_bytes())
        reports = start / "reports" / group.name
        shutil.rmtree(reports, ignore_errors=True)
        run.status = subprocess.run(command, cwd=start, env=variables, stdout=log, stderr=log).returncode
        run.save(folder)
        if reports.is_dir():
            shutil.make_archive(str(folder / "reports"), "gztar", reports.parent, group.name)


def empty_folder(folder: Path) -> None:
    if (folder / RUN).is_file():
        shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise Refusal(f"{folder} holds something other than a result: choose another folder for the results.")
    folder.mkdir(parents=True, exist_ok=True)
