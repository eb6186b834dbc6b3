import re
import shlex
from fnmatch import fnmatch

import pytest
import yaml

from ci import ROOT
from ci.groups import GROUPS
from ci.options import parse

WORKFLOW = yaml.safe_load((ROOT / ".github" / "workflows" / "transformers-xpu.yml").read_text())
STEPS = WORKFLOW["jobs"]["tests"]["steps"]


def test_no_input_is_pasted_into_a_script():
    assert not [step for step in STEPS if "${{" in step.get("run", "")]


@pytest.mark.parametrize("only_ours", [False, True])
def test_the_workflow_runs_each_group_once_and_checks_those_that_it_ran(only_ours):
    scripts = [step.get("run", "") for step in STEPS if not (only_ours and "!env.ONLY_OURS" in step.get("if", ""))]
    text = re.sub(r"\$\{ONLY_OURS:\+(.*)\}", r"\1" * only_ours, "\n".join(scripts))
    commands = [parse(shlex.split(line)) for line in re.findall(r"^python -m ci (.*)", text, re.MULTILINE)]
    for name in ("run", "check"):
        groups = [group for command in commands if command.command == name for group in command.groups]
        assert groups == (["ours"] if only_ours else list(GROUPS))


def test_a_change_to_what_the_job_builds_or_imports_starts_it():
    tests = [ROOT / "tests" / "conftest.py", *(ROOT / "tests" / "devices").glob("*.py")]
    imported = {name for test in tests for name in re.findall(r"^ *from ([\w.]+) import", test.read_text(), re.M)}
    needed = [f"{name.replace('.', '/')}/" for name in imported if (ROOT / name.partition(".")[0]).is_dir()]
    needed += ["pyproject.toml", "setup.py", "_optimum_inc_hook.py", "csrc/", "ci/"]
    patterns = WORKFLOW[True]["pull_request"]["paths"]  # YAML 1.1 reads `on` as true.
    assert [path for path in needed if not any(fnmatch(path, pattern) for pattern in patterns)] == []
