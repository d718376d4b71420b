"""python -m tests.virtual_gpu, and what only several processes can show."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu(virtual=True), pytest.mark.wide]
ROOT = Path(__file__).parents[3]

OVERRUN = """
import torch, triton, triton.language as tl

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 64), 1.0)

try:
    fill[(1,)](torch.zeros(60, device="cuda"))
    torch.cuda.synchronize()
except Exception:
    pass
"""
RANK = """
import sys, torch
from kodkod.engine.parallel.collectives import ProcessGroup

rank = int(sys.argv[1])
group = ProcessGroup("nccl", rank, 2, torch.device("cuda", rank))
group.connect(torch.distributed.FileStore(sys.argv[2], 2), "127.0.0.1")
x = torch.ones(4, device=f"cuda:{rank}")
group.broadcast(x) if rank else group.add_up(x)
torch.cuda.synchronize(rank)
"""


def virtually(*arguments, **variables):
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable, "-m"]
    return subprocess.run([*command, "tests.virtual_gpu", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_a_bad_access_that_a_grandchild_hides_fails_the_run(tmp_path):
    (tmp_path / "overrun.py").write_text(OVERRUN)
    result = virtually("--", "sh", "-c", f"python {tmp_path}/overrun.py; true")
    assert result.returncode == 1 and "outside" in result.stderr, result.stderr


def test_ranks_in_different_collectives_fail_the_run(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    ranks = f"for n in 0 1; do python {tmp_path}/rank.py $n {tmp_path}/store & done; wait"
    result = virtually("--cards", "3090,3090", "--", "sh", "-c", ranks)
    assert result.returncode == 1 and "different collectives" in result.stderr, result.stderr


@pytest.mark.parametrize(("order", "first"), [({}, "2080 Ti"), ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, "4090")])
def test_kodkod_numbers_the_cards_as_nvidia_smi_does_unless_told_otherwise(order, first, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    script = "import torch, kodkod; print(torch.cuda.get_device_name(0)); torch.ones(1, device='cuda:1').item()"
    result = virtually("--cards", "2080ti,4090", "--report", tmp_path / "report", "--", "python", "-c", script, **order)
    assert (result.returncode, result.stdout) == (0, f"Virtual RTX {first}\n"), result.stderr
    assert json.loads((tmp_path / "report").read_text())["operations"] > 0
