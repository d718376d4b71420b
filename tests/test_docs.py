"""The manual: its links lead somewhere, and the messages that it quotes are the program's."""

import ast
import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

MarkdownIt = pytest.importorskip("markdown_it").MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub names them."""
    seen = Counter()
    for opening, inline in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in inline.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def relative_links(page):
    for token in tokens(page):
        for child in token.children or ():
            target = child.attrGet("href") or child.attrGet("src")
            if target and not (parts := urlsplit(target)).scheme:
                yield target, (page.parent / unquote(parts.path)).resolve() if parts.path else page, parts.fragment


def broken_links(page):
    return [
        target
        for target, path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# With `install.sh`\n## Twice\n## Twice\n```\n# Code\n[x](unread.md)\n```\n"
        "[a](#with-installsh) [b](page.md#twice-1) [c](https://example.com/x) [d](#code) ![e](gone.svg)\n\n"
        "| Table |\n|---|\n| [f](page.md#twice-2) |\n"
    )
    assert broken_links(page) == ["#code", "gone.svg", "page.md#twice-2"]


def test_every_relative_link_and_anchor_resolves():
    assert {page.name: broken for page in (README, *PAGES) if (broken := broken_links(page))} == {}


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} - {path for _, path, _ in relative_links(README)} == set()


def quoted_messages(page):
    """The code spans in the first column of each table that is headed Message."""
    heading = None
    for row, cell, inline in zip(tokens(page), tokens(page)[1:], tokens(page)[2:], strict=False):
        if row.type == "tr_open" and cell.type == "th_open":
            heading = inline.content
        elif row.type == "tr_open" and heading == "Message":
            yield from (child.content for child in inline.children if child.type == "code_inline")


def texts_in(path):
    """Its strings, with … for what is filled in."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value.replace("%s", "…")


def test_troubleshooting_quotes_real_messages():
    texts = [text for path in ROOT.glob("kodkod/**/*.py") for text in texts_in(path)]
    said = re.sub(r"…+|\$\w+", "…", "\n".join([*texts, (ROOT / "install.sh").read_text()]))
    quotes = list(quoted_messages(ROOT / "docs/guide/troubleshooting.md"))
    assert quotes
    assert [quote for quote in quotes if quote.strip("… ") not in said] == []
