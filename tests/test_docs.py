"""The manual: it is short, its links lead somewhere, and the paths, names and messages that it quotes exist."""

import ast
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

from tests.manual import PAGES, README, ROOT, code_spans, tokens

CODE = [path for folder in ("kodkod", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py")]


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in (README, *PAGES)) <= 30_000
    sizes = {folder.name: len(list(folder.glob("*"))) for folder in (ROOT / "docs").iterdir()}
    assert set(sizes) == {"guide", "reference", "internals"} and max(sizes.values()) <= 15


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
    pages = README, ROOT / "CHANGELOG.md", *PAGES
    assert {page.name: broken for page in pages if (broken := broken_links(page))} == {}


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} - {path for _, path, _ in relative_links(README)} == set()


def test_the_pages_that_other_files_name_exist():
    others = [*ROOT.glob("*.y*ml"), *ROOT.glob("deploy/*.*"), ROOT / "Dockerfile", ROOT / "install.sh"]
    named = {name for path in CODE + others for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_quoted_paths_exist():
    """A path may leave out its first folders. Outside the internals, only those of the code count."""
    files = "\n".join(f"/{path.relative_to(ROOT)}" for path in [*CODE, *ROOT.glob("tests/data/*/*")])
    for page in PAGES:
        shape = r"[a-z_0-9/-]+(\.py|/)" if page.parent.name == "internals" else r"[a-z_0-9/]+\.py"
        paths = [span for span in code_spans(page) if re.fullmatch(shape, span)]
        modules = re.findall(r"(?<![\w/])(?:benchmarks|tests)(?:\.\w+)+", page.read_text(encoding="utf-8"))
        paths += [module.replace(".", "/") for module in modules]
        assert [path for path in paths if f"/{path}" not in files] == [], page


def test_the_reference_lists_every_route():
    surface = (ROOT / "tests/data/public_surface.txt").read_text().splitlines()
    routes = {line.split()[2].replace("/api/latest/", "/api/v1/") for line in surface if line.startswith("route ")}
    spans = [span for page in PAGES if page.parent.name == "reference" for span in code_spans(page)]
    listed = {re.sub(r"{\w+}", "{}", word) for span in spans for word in span.split()}
    assert routes and {re.sub(r"{\w+}", "{}", route) for route in routes} - listed == set()


def test_the_names_in_the_internals_exist():
    words = set(re.findall(r"\w+", "\n".join(path.read_text(encoding="utf-8") for path in CODE)))
    spans = [span for page in PAGES if page.parent.name == "internals" for span in code_spans(page)]
    names = {name for span in spans if re.fullmatch(r"[\w.]+(?<!\.py)", span) for name in span.split(".")}
    assert names - words <= {""}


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
