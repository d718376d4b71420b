"""The soak itself, on real servers. docs/internals/testing.md has the full run."""

import pytest

for package in ("fastapi", "prometheus_client", "psutil"):
    pytest.importorskip(package)

from benchmarks.soak.__main__ import main  # noqa: E402


def test_a_short_soak_with_a_kill_and_a_swap(capsys):
    status = main(["--requests", "48", "--clients", "16", "--kills", "1", "--swaps", "1"])
    report = capsys.readouterr().out
    assert status == 0 and "1 kills, 1 swaps" in report, report


@pytest.mark.slow
def test_a_server_that_keeps_pages_and_cuts_replies_fails_it(tmp_path, monkeypatch, capsys):
    """The faults are planted in the server's processes, and so not in the quiet engine."""
    (tmp_path / "sitecustomize.py").write_text(
        "from kodkod.engine.schedule import pages, sequence\n"
        "release, start = pages.PagePool.release, sequence.Sequence.__init__\n"
        "pages.PagePool.release = lambda pool, page: page == 1 or release(pool, page)\n"
        "def cut(self, request, max_seq_len):\n"
        "    start(self, request, max_seq_len)\n"
        "    self.limit -= request.max_tokens == 24\n"
        "sequence.Sequence.__init__ = cut\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("benchmarks.soak.server._SETTLING", 1)
    assert main(["--requests", "20", "--kills", "0", "--swaps", "0"]) == 1
    report = capsys.readouterr().out
    assert "still held 1 pages" in report and "BREACH: A request failed, as choice 0 is" in report
