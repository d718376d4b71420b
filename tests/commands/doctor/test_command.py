"""The command as a user runs it, and its report."""

import getpass
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kodkod.cli import parse_arguments
from kodkod.commands.doctor.findings import ENVIRONMENT, Finding
from kodkod.commands.doctor.report import as_json, as_table

ROOT = Path(__file__).parents[3]


def start(*flags, first_on_path=None):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(first_on_path or "")}
    command = [sys.executable, "-m", "kodkod", "doctor", *flags]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_healthy_cpu_passes_and_is_told_what_was_not_checked(triton, tmp_path):
    if not triton:
        (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None")
    doctor = start("--json", "--jobs", "1", first_on_path=tmp_path)
    output, progress = doctor.communicate()
    report = json.loads(output)
    assert doctor.returncode == 0 and report["ok"] and set(report) == {"ok", "checks"}, output
    assert {tuple(check) for check in report["checks"]} == {("group", "name", "status", "detail", "fix", "log")}
    statuses = {(check["group"], check["status"]) for check in report["checks"] if check["group"] != ENVIRONMENT}
    assert statuses == {("GPU", "skip"), ("cpu graphs", "ok"), ("cpu kernels", "ok"), ("cpu reference", "ok")}
    assert "Checking cpu" in progress


@pytest.mark.parametrize(
    ("source", "reason"),
    [("import absent_library", "No module named 'absent_library'"), ("import os; os.kill(os.getpid(), 9)", "signal 9")],
)
def test_a_broken_torch_fails_and_the_rest_is_still_reported(tmp_path, source, reason):
    (tmp_path / "torch.py").write_text(source)
    doctor = start(first_on_path=tmp_path)
    table = doctor.communicate()[0]
    assert doctor.returncode == 1
    assert (
        table.count("FAIL") == 1 and reason in table and "C compiler" in table and "- torch: Run ./install.sh" in table
    )


def test_an_interrupted_run_reports_what_it_has_and_leaves_no_child(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "torch.py").write_text(
        f"import os, signal\nwith open({str(pipe)!r}, 'w') as f: f.write(str(os.getpid()))\nsignal.pause()"
    )
    (tmp_path / "triton.py").touch()
    doctor = start("--json", first_on_path=tmp_path)
    child = pipe.read_text()
    doctor.send_signal(signal.SIGTERM)
    report = json.loads(doctor.communicate()[0])
    assert doctor.returncode == 130 and not report["ok"] and report["checks"][0]["name"] == "system"
    assert not Path("/proc", child).exists()


@pytest.mark.parametrize("flag", ["--jobs=0", "--jobs=1.5", "--timeout=-1", "--timeout=nan", "--timeout=inf"])
def test_bad_numbers_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["doctor", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_passes_share_a_row_and_so_do_failures_with_one_cause():
    findings = [Finding("cuda:0 tuned", name, "fail", "no ptxas", "Install it.") for name in "edcba"]
    findings += [Finding("cuda:0 tuned", "f", "ok"), Finding(ENVIRONMENT, "torch", "ok", "2.11")]
    assert as_table(findings).splitlines() == [
        "ok    torch         2.11",
        "FAIL  cuda:0 tuned  a; b; c; and 2 more: no ptxas",
        "ok    cuda:0 tuned  1 of 6 passed",
        "",
        "What to do:",
        "- cuda:0 tuned: Install it.",
        "",
        "2 ok, 5 failed, 0 with a warning, 0 skipped.",
    ]


@pytest.mark.parametrize("render", [as_table, as_json])
def test_the_user_is_not_named(render, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/people/a.smith/")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    text = "/srv/people/a.smith/.triton /home/bob/x /mnt/c/Users/Carol/y /tmp/cache_ann/z cannot /annex"
    output = render([Finding(ENVIRONMENT, "cache", "fail", text, text, text)])
    assert "~/.triton ~/x ~/y /tmp/cache_USER/z cannot /annex" in output
    assert not any(name in output for name in ("smith", "bob", "Carol", "_ann"))
