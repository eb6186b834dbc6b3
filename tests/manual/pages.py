"""The pages of the manual, as GitHub reads them."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int  # Of its fence.
    language: str
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def snippets(page):
    blocks = [token for token in tokens(page) if token.type in ("fence", "code_block")]
    return [Snippet(page, block.map[0] + 1, block.info.strip(), block.content) for block in blocks]


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    return [part.attrs.get("href") or part.attrs["src"] for part in parts if part.type in ("link_open", "image")]


def anchors(page):
    found, seen, parts = set(), Counter(), tokens(page)
    for title in (parts[at + 1] for at, token in enumerate(parts) if token.type == "heading_open"):
        slug = re.sub(r"[^\w -]", "", "".join(part.content for part in title.children).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found
