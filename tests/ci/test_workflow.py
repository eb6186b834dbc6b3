import shlex

import yaml

from ci import ROOT
from ci.groups import GROUPS
from ci.options import parse

WORKFLOW = yaml.safe_load((ROOT / ".github" / "workflows" / "transformers-xpu.yml").read_text())
SCRIPTS = [step["run"] for step in WORKFLOW["jobs"]["tests"]["steps"] if "run" in step]


def test_no_input_is_pasted_into_a_script():
    assert not [script for script in SCRIPTS if "${{" in script]


def test_the_workflow_runs_every_group_once_and_checks_them_all():
    lines = [line for script in SCRIPTS for line in script.splitlines() if line.startswith("python -m ci ")]
    commands = [parse(shlex.split(line)[3:]) for line in lines]
    for name in ("run", "check"):
        assert [group for command in commands if command.command == name for group in command.groups] == list(GROUPS)
