"""The host-side benchmarks run and report. How fast they find this machine is not tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny


def report(module, *arguments):
    command = [sys.executable, "-m", f"benchmarks.{module}", "--json", *map(str, arguments)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)
    assert result.returncode == (0 if found["passed"] else 1)
    return found


def test_host_costs():
    found = report("host_costs", "--turns", 1)
    ratios = found["ratios"]
    limits = {("drafts", 1.03), *((style, limit) for style in ("greedy", "chat") for limit in (1.3, 6))}
    assert {(row["style"], row["limit"]) for row in ratios} == limits
    assert found["passed"] == all(0 < row["ratio"] <= row["limit"] for row in ratios)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "default"])
def test_streaming_cost(tmp_path, model):
    pytest.importorskip("uvicorn")
    found = report("streaming_cost", *[tiny.dense(tmp_path)] * (model == "tiny"), "--turns", 2, "--tokens", 4)
    assert found["tokens"] == 4 and found["in_process_rate"] > 0 and found["http_rate"] > 0
    assert found["passed"] == (found["ratio"] >= 0.95)
