"""pytest, made to be cut short: a failure is printed when it happens, and so is the tally, as a line of JSON.

This module is both the program and a plugin of the pytest that it runs.
"""

import json
import os
import sys
from collections import Counter
from contextlib import redirect_stdout

import pytest


class _Tally:
    def __init__(self) -> None:
        self._selected = 0
        self._outcomes: dict[str, str] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._selected = len(session.items)
        self._print()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._selected = len(ids)
        self._print()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._note(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def _note(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self._outcomes.get(report.nodeid) != "failed":
            self._outcomes[report.nodeid] = report.outcome
            if report.failed:
                print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-6000:]}", file=sys.__stderr__, flush=True)
            self._print()

    def _print(self) -> None:
        counts = Counter(self._outcomes.values())
        failed = [name for name, outcome in self._outcomes.items() if outcome == "failed"]
        tally = {"selected": self._selected, "passed": counts["passed"], "skipped": counts["skipped"], "failed": failed}
        print(json.dumps(tally), file=sys.__stdout__, flush=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """The tests of whole models come first: they say the most, and take the longest."""
    items.sort(key=lambda item: item.path.parent.name in ("kernels", "doctor"))


def pytest_runtest_logfinish() -> None:
    """A worker whose CUDA context is dead would fail every later test. xdist replaces one that exits."""
    torch = sys.modules.get("torch")
    if "PYTEST_XDIST_WORKER" in os.environ and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


if __name__ == "__main__":
    flags = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", __spec__.name]
    with redirect_stdout(sys.stderr):
        sys.exit(pytest.main([*flags, *sys.argv[1:]], plugins=[_Tally()]))
