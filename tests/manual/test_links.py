import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import PAGES, ROOT, anchors, links


def broken_links(page):
    broken = []
    for link in links(page):
        address = urlsplit(link)
        target = page.parent / unquote(address.path) if address.path else page
        if not address.scheme and (
            not target.exists() or (address.fragment and address.fragment not in anchors(target))
        ):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_every_page_that_the_source_names_exists():
    folders = ("optimum", "csrc", "benchmarks", "examples", "ci", "tests", ".github")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".h", ".yml")]
    own = [path for path in files if not path.is_relative_to(ROOT / "benchmarks" / "work")]
    named = {name for path in own for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert "docs/format.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_a_missing_file_picture_or_heading_is_found(tmp_path):
    good = "[a](#size-error-and-from_x) [b](page.md#size-error-and-from_x-1)"
    bad = "| A |\n|---|\n| [c](#size) [d](gone.md) ![e](gone.png) |"
    (page := tmp_path / "page.md").write_text("# Size, error and `from_x`\n" * 2 + f"{good}\n\n{bad}\n")
    assert broken_links(page) == ["#size", "gone.md", "gone.png"]
