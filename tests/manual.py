"""The manual's pages, as Markdown tokens."""

from functools import cache
from pathlib import Path

import pytest

MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def code_spans(page):
    return [child.content for token in tokens(page) for child in token.children or () if child.type == "code_inline"]
