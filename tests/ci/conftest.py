import textwrap

import pytest

from ci import ROOT
from ci.__main__ import main
from ci.environment import Environment

# What matters here of Transformers' own conftest.py: it has the option, and it calls an empty run a success.
CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--make-reports")

def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = 0
"""


class Suite:
    """A stand-in for Transformers' checkout, and the commands on it."""

    def __init__(self, folder, capsys):
        self.checkout, self.results, self.baselines = folder / "checkout", folder / "results", folder / "baselines"
        self.capsys = capsys
        self.write(CONFTEST, "conftest.py")

    def write(self, source, name="tests/test_it.py"):
        path = self.checkout / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("import os, pytest\n" + textwrap.dedent(source))

    def command(self, name, *arguments, groups=("top",)):
        status = main([name, f"--results={self.results}", "--groups", *groups, *map(str, arguments)])
        return status, self.capsys.readouterr().out

    def run(self, *pytest_arguments, spec="cpu", **groups):
        spec = ROOT / "ci" / "specs" / f"{spec}.py"
        return self.command("run", "--checkout", self.checkout, "--spec", spec, "--pytest", *pytest_arguments, **groups)

    def check(self, *arguments, **groups):
        return self.command("check", "--baselines", self.baselines, *arguments, **groups)

    def record(self, **groups):
        return self.command("record", "--baselines", self.baselines, **groups)


@pytest.fixture
def probed_suite(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # A file may be rewritten within a second, at the same size.
    return Suite(tmp_path, capsys)


@pytest.fixture
def suite(probed_suite, monkeypatch):
    """Spares the probe of the device, which imports torch."""
    environment = Environment("cpu", [], [], {"torch": "2.13.0", "transformers": "5.5.0"})
    monkeypatch.setattr(Environment, "probe", lambda spec: environment)
    return probed_suite
