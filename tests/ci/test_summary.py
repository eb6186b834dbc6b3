import random
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ci.baseline import Verdict
from ci.results import Result, Run
from ci.summary import STEP_TABLE_BYTES, summary


def tables(markdown):
    """Each table's rows under its heading, as a browser would show them."""
    page = ElementTree.fromstring(f"<page>{MarkdownIt().enable('table').render(markdown)}</page>")
    assert not page.findall(".//td/*/*") and all(part.tag == "code" for part in page.findall(".//td/*"))
    return {
        heading.text: [["".join(cell.itertext()) for cell in row] for row in body.iterfind("tbody/tr")]
        for heading, body in pairwise(page)
        if heading.tag == "h2"
    }


def verdict_of(tests):
    return Verdict("models", Result(Run("xpu", {}, [], status=1), tests, list(tests), len(tests)), None)


SOURCE = """
def test_passes(): pass
def test_fails(): raise NotImplementedError("aten::eig\\nmore")
@pytest.mark.parametrize("number", range(2))
def test_skips(number): pytest.skip("needs two devices")
@pytest.mark.xfail(reason="no float64")
def test_expected(): assert False
"""


@pytest.mark.slow
def test_the_tables_give_counts_versions_failures_and_skips_but_no_credential(suite, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    suite.write(SOURCE)
    suite.run()
    suite.check("--step-summary", tmp_path / "step.md")
    markdown = (suite.results / "summary.md").read_text()
    assert (tmp_path / "step.md").read_text() == markdown
    assert "hf_secret" not in markdown

    found = tables(markdown)
    assert found["Results"] == [["top", "FAILED (no baseline, so no test may fail)", "1", "1", "", "0", "3"]]
    assert ["transformers", "5.5.0", "all"] in found["Versions and environment"]
    assert ["ZE_AFFINITY_MASK", "1", "all"] in found["Versions and environment"]
    assert found["Failures"] == [["top", "tests/test_it.py::test_fails", "failed", "NotImplementedError: aten::eig"]]
    common, rare = "needs two devices", "expected to fail: no float64"
    assert found["Reasons for skips"] == [["top", "2", common], ["top", "1", rare]]
    tests = {"test_expected": rare, "test_skips[0]": common, "test_skips[1]": common}
    assert found["Skips"] == [["top", f"tests/test_it.py::{test}", reason] for test, reason in tests.items()]


def test_any_name_and_reason_stay_text_in_their_cells():
    pieces = ["|", "\\", "`", "``", "<b>", "*", "_", "[a](b)", "&amp;", "\n", "\r", " ", "a", "é", "# "]
    chance = random.Random(0)
    texts = sorted({"t" + "".join(chance.choices(pieces, k=6)) for _ in range(300)})
    rows = tables(summary([verdict_of({text: ("failed", text[1:]) for text in texts})]))["Failures"]
    flat = [text.replace("\n", " ").replace("\r", " ") for text in texts]
    assert rows == [["models", text.strip(), "failed", text[1:].strip()] for text in flat]


@pytest.mark.slow
def test_a_name_gives_the_runner_no_command(suite):
    suite.write("@pytest.mark.parametrize('text', ['##[error]a', '\\n::error::a'])\ndef test_a(text): assert False")
    suite.run()
    said = suite.check()[1]
    assert said.count("new failure") == 2
    assert "##[" not in said
    assert "\n::" not in said


def test_a_step_summary_fits_githubs_limit_and_says_what_it_left_out():
    tests = {f"{n}{'é' * 200}": (("failed", "skipped")[n % 2], f"{n}{'é' * 400}") for n in range(2000)}
    short = summary([verdict_of(tests)], STEP_TABLE_BYTES)
    assert len(short.encode()) < 2**20 < len(summary([verdict_of(tests)]).encode())
    assert f"\n{1000 - len(tables(short)['Failures'])} more rows are in" in short
