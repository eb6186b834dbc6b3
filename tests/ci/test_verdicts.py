import json

import pytest

pytestmark = pytest.mark.slow

KNOWN = "def test_a(): assert False\ndef test_b(): pass\n"


@pytest.fixture
def recorded(suite):
    suite.write(KNOWN)
    suite.run()
    assert suite.record()[0] == 0
    return suite


def test_a_run_passes_against_its_own_baseline(recorded):
    assert json.loads((recorded.baselines / "cpu" / "top.json").read_text())["failures"] == ["tests/test_it.py::test_a"]
    status, said = recorded.check()
    assert (status, said.splitlines()[0]) == (0, "top: passed")


def test_the_same_count_under_other_names_is_a_new_failure_and_a_new_pass(recorded):
    recorded.write("def test_a(): pass\ndef test_b(): assert False\n")
    recorded.run()
    status, said = recorded.check()
    assert status == 1
    assert "new failure: tests/test_it.py::test_b" in said
    assert "new pass: tests/test_it.py::test_a" in said


@pytest.mark.parametrize(("source", "outcome"), [("def test_a(): pytest.skip()", "skipped"), ("", "gone")])
def test_a_known_failure_that_no_longer_runs_fails_the_job(recorded, source, outcome):
    recorded.write(f"{source}\ndef test_b(): pass\n")
    recorded.run()
    status, said = recorded.check()
    assert status == 1
    assert f"known failure is {outcome}: tests/test_it.py::test_a" in said


@pytest.mark.parametrize(("holds", "expected"), [(True, 0), (False, 1)])
def test_without_a_baseline_no_test_may_fail(suite, holds, expected):
    suite.write(f"def test_a(): assert {holds}")
    suite.run()
    status, said = suite.check()
    assert status == expected
    assert "no baseline, so no test may fail" in said


TEARDOWN = "@pytest.fixture\ndef broken():\n    yield\n    raise OSError\ndef test_c(broken): pass"
AT_EXIT = "import atexit\natexit.register(os._exit, 3)"
SKIP_ALL = "pytestmark = pytest.mark.skip"
KILL = "def test_c(): os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("source", "arguments", "problem"),
    [
        (KILL, [], "crashed: pytest exited with -9 in tests/test_it.py::test_c"),
        (KILL, ["-p", "xdist", "-n", "1"], "crashed: tests/test_it.py::test_c"),
        ("def test_c(): os._exit(0)", [], "crashed: pytest exited with 0 in tests/test_it.py::test_c"),
        (AT_EXIT, [], "crashed: pytest exited with 3, which its tests don't explain"),
        ("", ["-x"], "crashed: pytest exited with 1 after 1 of 2 tests"),
        ("", ["--no-such-flag"], "crashed: pytest exited with 4 before its first test"),
        ("import no_such_module", [], "error: tests/test_it.py"),
        (TEARDOWN, [], "error: tests/test_it.py::test_c"),
        ("", ["-k", "nothing"], "empty: no test was collected"),
        (SKIP_ALL, [], "empty: every test was skipped"),
    ],
)
def test_a_crash_an_error_or_an_empty_group_fails_the_job_and_is_never_recorded(suite, source, arguments, problem):
    suite.write(KNOWN + source)
    suite.run(*arguments)
    for status, said in (suite.check(), suite.record()):
        assert status == 1
        assert f"  {problem}\n" in said
    assert not suite.baselines.exists()


def test_only_the_optional_group_may_be_missing(suite):
    suite.write("def test_a(): pass")
    suite.run(groups=["benchmark", "trainer"])
    assert suite.check(groups=["benchmark"])[0] == 0
    status, said = suite.check(groups=["benchmark", "trainer", "utils"])
    assert status == 1
    assert "benchmark: not in this version\ntrainer: FAILED" in said
    assert "utils: FAILED\n  not run" in said


def test_a_run_that_was_stopped_in_mid_line_is_a_crash(recorded):
    folder = recorded.results / "top"
    run = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(run | {"status": None}))
    (folder / "events.jsonl").write_text((folder / "events.jsonl").read_text()[:-10])
    assert "crashed: pytest was stopped in tests/test_it.py::test_b" in recorded.check()[1]


def test_a_damaged_baseline_is_refused_and_can_be_recorded_again(recorded):
    path = recorded.baselines / "cpu" / "top.json"
    miscounted = json.dumps(json.loads(path.read_text()) | {"failed": 2})
    for text, cause in [(miscounted, "counts 2 failures but names 1"), ("<<<<<<< HEAD", "is not a baseline")]:
        path.write_text(text)
        status, said = recorded.check()
        assert status == 2
        assert cause in said
    recorded.record()
    assert recorded.check()[0] == 0
