"""Gives Transformers' --make-reports to tests that lack its conftest.py: ours, and those of its source package."""

import pytest
from transformers import testing_utils


def pytest_addoption(parser: pytest.Parser) -> None:
    testing_utils.pytest_addoption_shared(parser)


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    testing_utils.pytest_terminal_summary_main(terminalreporter, id=config.getoption("--make-reports"))
