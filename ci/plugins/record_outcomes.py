"""A pytest plugin that writes a line of JSON for each event as it happens, so that a crash loses none of them."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record-outcomes", type=Path, help="the file to write the events to")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process.
        config.pluginmanager.register(Recorder(config.getoption("--record-outcomes")))


class Recorder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, event: str, **fields: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, **fields}) + "\n")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write("error" if report.failed else "skipped", test=report.nodeid, reason=reason(report))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write("started", test=nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            # A report of none of these phases is xdist's, for a worker that died.
            event = {"setup": "error", "call": "failed", "teardown": "error"}.get(report.when, "crashed")
            self.write(event, test=report.nodeid, reason=reason(report))
        elif report.skipped:
            self.write("skipped", test=report.nodeid, reason=reason(report))
        elif report.passed and report.when == "call":
            self.write("passed", test=report.nodeid, reason="")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.write("finished", collected=session.testscollected)


def reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}"
    if isinstance(report.longrepr, tuple):  # A skip's file, line and reason.
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return crash.message.strip().partition("\n")[0]
    return report.longreprtext.strip().rpartition("\n")[2]
