"""Threads, and the cache of compiled code."""

import os
import random
import subprocess
import sys

import pytest
import torch

from kodkod.kernels import dispatch
from kodkod.kernels.cpu.jit import program
from kodkod.kernels.cpu.jit.arithmetic import exp, from_half, to_half
from kodkod.kernels.cpu.jit.code import F32, I16, I64
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import ISAS
from kodkod.kernels.cpu.jit.program import KernelStage, Program, call
from kodkod.kernels.cpu.jit.recording import Recording, invoke, temporary
from tests.kernels.cpu.isas import BEST


def add_up(c, task, before, count, out):
    total = c.variable(task)
    for index in c.range(0, count):
        total.value += c.load(before + index * 8, I64)
    c.store(out + task * 8, total.value % 1009)


@pytest.mark.parametrize("openmp", [True, False])
def test_a_stage_sees_all_of_the_one_before(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    if not openmp:
        monkeypatch.setattr(program, "_openmp", lambda: None)
        monkeypatch.setattr(program, "_thread_team", program._thread_team.__wrapped__)
    sizes = random.Random(0).choices(range(1, 200), k=200)
    rows, expected = torch.zeros(201, 200, dtype=torch.int64), torch.zeros(1)
    kernel = address_of(add_up, BEST)
    run = Program([KernelStage(size, (call(kernel, rows[i], 200, rows[i + 1]),)) for i, size in enumerate(sizes)])
    for size in sizes:
        expected = (expected.sum().long() + torch.arange(size)) % 1009
    for _ in range(10):
        rows.zero_()
        run()
        assert torch.equal(rows[-1, : sizes[-1]], expected)


def test_a_recording_reuses_memory_only_after_a_barrier():
    recording = Recording()
    with recording.active():
        first = temporary(4, 100)
        address, view = first.data_ptr(), first[1:]
        del first
        invoke(KernelStage(1, ()))
        kept = [temporary(4, 100)]
        del view
        invoke(KernelStage.rows(4))  # which is fused with its neighbours, so one row may be ahead of another
        kept.append(temporary(4, 100))
        invoke(KernelStage(1, ()))
        kept.append(temporary(4, 100))
    assert [x.data_ptr() == address for x in kept] == [False, False, True]


def convert(c, task, x, halves, back, powers):
    values = c.load(x + task * 16, F32, 4)
    c.store(halves + task * 8, to_half(c, values))
    c.store(back + task * 16, from_half(c, c.load(halves + task * 8, I16, 4)))
    c.store(powers + task * 16, exp(c, values))


@pytest.mark.parametrize("isa", [BEST, ISAS[-1]], ids=lambda isa: isa.name)
def test_fp16_and_exp_are_torchs(isa):
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([every, (every + every.roll(1)) / 2, every * 1.0003])
    halves, back, powers = x.half(), torch.empty_like(x), torch.empty_like(x)
    invoke(KernelStage(len(x) // 4, (call(address_of(convert, isa), x, halves.zero_(), back, powers),)))
    for got in (halves.float(), back):
        torch.testing.assert_close(got, x.clamp(-65504, 65504).half().float(), rtol=0, atol=0, equal_nan=True)
    inside = ~(x > 87)
    torch.testing.assert_close(powers[inside], x[inside].exp(), rtol=5e-7, atol=1e-26, equal_nan=True)


COMPILE = """
from kodkod.kernels.cpu import pointwise
from kodkod.kernels.cpu.jit import compiler, isa
print(compiler._compiled(pointwise.add_rows, isa.ISAS[-1], ()).cache_hits)
"""


@pytest.mark.slow
def test_code_is_cached_and_a_damaged_cache_only_warns(tmp_path):
    def start():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
        return done.stdout.strip(), "NUMBA_CACHE_DIR" in done.stderr

    assert [start(), start()] == [("0", False), ("1", False)]
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"damaged")
    assert start() == ("0", True)


def test_without_numba_the_reference_runs_and_says_why(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "kodkod.kernels.cpu.backend", None)
    kernels = dispatch.Kernels(torch.device("cpu"), "auto")
    assert (kernels.describe(), kernels.costs.packed) == ("reference", False) and "upgrade numba" in caplog.text
