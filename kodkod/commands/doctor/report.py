"""The findings as a table or as JSON, without anything that names the user."""

import dataclasses
import getpass
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kodkod.commands.doctor.findings import ENVIRONMENT, Finding

_NAMES_SHOWN = 3


def healthy(findings: Sequence[Finding]) -> bool:
    return all(finding.status != "fail" for finding in findings)


def as_json(findings: Sequence[Finding], complete: bool = True) -> str:
    checks = [{key: _anonymous(text) for key, text in dataclasses.asdict(found).items()} for found in _sorted(findings)]
    return json.dumps({"ok": complete and healthy(findings), "checks": checks}, indent=2)


def as_table(findings: Sequence[Finding], complete: bool = True) -> str:
    findings = _sorted(findings)
    rows = list(_rows(findings))
    width = max((len(label) for _, label, _ in rows), default=0)
    lines = [f"{'FAIL' if status == 'fail' else status:4}  {label:{width}}  {text}" for status, label, text in rows]
    fixes: dict[str, dict[str, None]] = {}
    for found in findings:
        if found.fix:
            fixes.setdefault(found.fix, {})[_label(found)] = None
    if fixes:
        lines += ["", "What to do:", *(f"- {', '.join(labels)}: {fix}" for fix, labels in fixes.items())]
    counts = Counter(found.status for found in findings)
    tally = f"{counts['ok']} ok, {counts['fail']} failed, {counts['warn']} with a warning, {counts['skip']} skipped."
    return _anonymous("\n".join([*lines, "", tally if complete else f"Interrupted. So far: {tally}"]))


def _sorted(findings: Sequence[Finding]) -> list[Finding]:
    """The environment as it was found, then the checks, which end in any order."""
    checks = sorted((f for f in findings if f.group != ENVIRONMENT), key=lambda f: (f.group.lower(), f.name))
    return [found for found in findings if found.group == ENVIRONMENT] + checks


def _label(finding: Finding) -> str:
    return finding.name if finding.group == ENVIRONMENT else finding.group


def _rows(findings: Sequence[Finding]) -> Iterator[tuple[str, str, str]]:
    """The table's rows. The checks of a group that ended in the same way share one."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for found in findings:
        if found.group == ENVIRONMENT:
            yield found.status, found.name, found.detail
        else:
            alike.setdefault((found.group, found.status, found.detail), []).append(found.name)
    totals = Counter(found.group for found in findings)
    for (group, status, detail), names in alike.items():
        if status == "ok":
            yield status, group, f"{len(names)} of {totals[group]} passed"
        elif names == ["checks"]:
            yield status, group, detail
        else:
            more = f"; and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            yield status, group, f"{'; '.join(names[:_NAMES_SHOWN])}{more}: {detail}"


def _anonymous(text: str) -> str:
    home = os.path.expanduser("~")
    for folder in {home.rstrip("/"), os.path.realpath(home).rstrip("/")} - {"", "~"}:
        text = re.sub(rf"(?<![\w.-]){re.escape(folder)}(?![\w-])", "~", text)
    text = re.sub(r"(?<![\w.-])(/home|(/mnt/[a-z])?/Users)/[\w.@-]+", "~", text)
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = re.compile(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])")
        text = re.sub(r"\S*/\S*", lambda path: user.sub("USER", path[0]), text)
    return text
