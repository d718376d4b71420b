"""The script for a machine with a GPU."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, replace

import pytest

from benchmarks.on_gpu.plan import Host, selected_files, waves
from benchmarks.on_gpu.schedule import ROOT, Outcome, Stage, Wave, run_waves
from benchmarks.on_gpu.summary import REHEARSAL, goals, summary
from kodkod.cli import parse_arguments
from kodkod.commands.bench.report import (
    Baseline,
    BenchReport,
    CandidateTiming,
    ContestResult,
    Decode,
    ModelFacts,
    ProductTiming,
)

H100 = Host("NVIDIA H100 80GB HBM3", 79 << 30, 16)
WEB_PACKAGES = ("fastapi", "pydantic", "pydantic_core", "starlette", "sse_starlette", "uvicorn", "openai")


def shell(name, script):
    return Stage(name, f"{name}.log", ("sh", "-c", script))


def run(folder, *plan, **options):
    return {outcome.stage.name: outcome for outcome in run_waves(plan, folder, time.monotonic(), **options)}


def test_a_failed_stage_does_not_stop_the_next(tmp_path):
    failing = shell("a", """echo trouble >&2; echo '{"n": 1}'; echo noise; echo '{"n": 2}'; echo '{"n":'; exit 1""")
    outcomes = run(tmp_path, Wave((failing, shell("b", "true")), 60), Wave((shell("c", "echo '{}'"),), 60))
    got = {name: (outcome.status, outcome.report) for name, outcome in outcomes.items()}
    assert got == {"a": ("failed", {"n": 2}), "b": ("failed", None), "c": ("ok", {})}
    assert "\ntrouble\n" in (tmp_path / "a.log").read_text()


def test_a_late_stage_is_ended_with_its_children_and_the_next_keeps_its_budget(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    stubborn = shell("a", f"trap '' TERM; sleep 1000 > {tmp_path}/pipe & wait")
    plan = Wave((stubborn,), 1), Wave((shell("b", "echo {}"),), 60), Wave((shell("c", "echo {}"),), 1, least=100)
    assert [outcome.status for outcome in run(tmp_path, *plan, grace=0.2).values()] == ["late", "ok", "skipped"]
    os.set_blocking(pipe, True)
    assert os.read(pipe, 1) == b""  # returns once no process has it open
    os.close(pipe)


@pytest.mark.parametrize("host", [H100, Host("RTX 2060", 6 << 30, 1), Host(None, 0, 2)])
def test_the_plan_fits_its_time_and_its_commands_parse(host, tmp_path):
    plan = waves(host, tmp_path)
    assert sum(wave.budget for wave in plan) < 8 * 60 - 10
    assert all(stage.name.startswith("compile") for stage in plan[0].stages)
    assert [stage.name for stage in plan[1].stages] == ["doctor", "tests"]
    assert all(len(wave.stages) == 1 for wave in plan[2:])
    stages = [stage for wave in plan for stage in wave.stages]
    assert len({stage.name for stage in stages}) == len(stages)
    for stage in stages:
        if stage.name not in ("tests", "verify"):
            options = parse_arguments(stage.command[3:])
            if stage.name != "doctor":
                assert options.quick == (not host.card or stage.name.startswith("compile"))
                assert (options.synthetic == "tiny") == (not host.card)
                assert options.retime != options.sweep


def test_the_selection_leaves_out_the_server_and_compiling_ahead_of_time():
    files = selected_files()
    assert {"tests/kernels/gpu/test_matmul.py", "tests/engine/test_graphs.py"} < set(files)
    assert not any("ahead_of_time" in name or "server" in name for name in files)


def bench(name, decodes, **others):
    report = BenchReport("0", False, ModelFacts("synthetic", kernels=["tuned"]), **others)
    return Outcome(shell(name, ""), "ok", 1, asdict(replace(report, decode=[Decode(*cell) for cell in decodes])))


def test_the_targets_are_read_from_the_right_cells():
    outcomes = [
        bench("exl2", [(128, 1, 500), (128, 8, 3000), (128, 32, None, None, None, "No room.")]),
        bench("exl3", [(128, 1, 400), (128, 8, 2800), (16384, 1, 200)], baseline=Baseline(2048, 32, 9, 10, 0.9)),
        bench("exl3-q4", [(128, 1, 290), (16384, 1, 250)], baseline=Baseline(2048, 8, skipped="Too large.")),
        bench("27b", [(128, 1, 150)]),
        Outcome(shell("verify", ""), "ok", 1, {"drafted": 7, "plain_seconds": 1, "verify_seconds": 2, "ratio": 2}),
    ]
    reports = {outcome.stage.name: outcome.report for outcome in outcomes}
    assert [goal.measured for goal in goals(reports, H100)] == [500, 400, 150, 6, 7, None, 0.9, 1.25, 0.5]
    text = summary([*outcomes[:3], Outcome(shell("27b", ""), "late"), outcomes[4]], H100)
    verdicts = [line.split()[-1] for line in text.splitlines()[-10:-1]]
    assert verdicts == ["met", "MISSED", "measured", "MISSED", "met", "measured", "met", "met", "MISSED"]
    assert "skipped. No room." in text and "on 8 layers: skipped. Too large." in text
    assert "a step takes 1000.00 ms, and 2000.00 with 7 drafted tokens" in text


def test_the_summary_has_each_candidates_time():
    def contests(*seconds):
        ways = CandidateTiming("standard", 4e-5), CandidateTiming("prefetch", skipped="it failed")
        return [ContestResult("cuda:0", "product", "4x8", "int8", [*ways, CandidateTiming("int8", s)]) for s in seconds]

    product = ProductTiming("q_proj", 4, 8, 1, "kodkod", 1e-5, None, 0.8, 0.01)
    outcomes = bench("compile exl3", [], choices=contests(1)), bench("exl3", [], choices=contests(1e-5, 3e-5))
    lines = [
        " ".join(line.split()) for line in summary([*outcomes, bench("27b", [], products=[product])], H100).split("\n")
    ]
    assert "product, 4x8: int8 (standard 40.0 us; prefetch is out: it failed; int8 10.0 us)" in lines
    assert {"int8 2 0.25 0.75", "prefetch 0 not timed"} < set(lines)
    assert "q_proj at 1 row: 10.0 us, 80% of the memory's rate, 1% of the tensors'" in lines


DYING_CONTEXT = """
import sys, types, pytest

pytestmark = getattr(pytest.mark, "gpu")

def test_a_kills_the_context():
    def synchronize():
        raise RuntimeError
    sys.modules["torch"] = types.SimpleNamespace(
        cuda=types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    )
    assert False, "an illegal access"

def test_b_needs_a_new_one():
    assert "torch" not in sys.modules

def test_c_too():
    assert "torch" not in sys.modules
"""


def test_tests_carry_on_after_one_kills_its_context(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/test_it.py").write_text(DYING_CONTEXT)
    (tmp_path / "test_other.py").write_text("def test_not_for_a_gpu():\n    assert False")
    (tmp_path / "test_broken.py").write_text("import absent")
    (stage,) = (stage for stage in waves(Host("card", 3 << 30, 1), tmp_path)[1].stages if stage.name == "tests")
    command = (
        *(word for word in stage.command if not word.startswith("tests/")),
        f"--rootdir={tmp_path}",
        str(tmp_path),
    )
    outcome = run(tmp_path, Wave((Stage("tests", "log", command, stage.variables),), 600))["tests"]
    failed = ["test_broken.py", "kernels/test_it.py::test_a_kills_the_context"]
    assert outcome.status == "failed" and outcome.report == {"selected": 3, "passed": 2, "skipped": 0, "failed": failed}
    assert "an illegal access" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_rehearsal_without_the_web_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({WEB_PACKAGES}))")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.on_gpu", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.endswith(f"{REHEARSAL}\n"), result.stdout + result.stderr
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert {stage["status"] for stage in results["stages"].values()} == {"ok"}
    assert all(goal["measured"] for goal in results["targets"]) and results["stages"]["tests"]["report"]["passed"]
    assert "unexpected form" not in result.stdout and len(list((tmp_path / "out").iterdir())) == 9
