"""Running stages of kernels on several threads, with no Python between them.

A program numbers the tasks of all its stages in one sequence. Each thread takes the next number, waits until the tasks
that it depends on are done, and runs it. A thread that comes late or runs slowly therefore just takes fewer.
"""

import ctypes
import functools
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from llvmlite import ir
from torch import Tensor

from kodkod.kernels.cpu.jit.code import I32, I64, Code, Value
from kodkod.kernels.cpu.jit.compiler import address_of
from kodkod.kernels.cpu.jit.isa import ISAS

Call = tuple[int, ...]
"""A kernel's address, the count of its arguments, and those."""

# A program's words: two counters with a pair of cache lines each, the count of tasks, and the stages.
_TAKEN, _DONE, _TOTAL, _STAGES = 0, 16, 32, 33
# A stage's words: its first task, its last + 1, the tasks that must be done before it, its size, and its calls.
_FIRST, _END, _AFTER, _SIZE, _CALLS = range(5)
_PATIENCE = 2000  # spins, after which a waiting thread offers its core to the one that it waits for


def call(address: int, *arguments: Tensor | int | float | None) -> Call:
    """Packs a kernel call. A tensor becomes its address, and None becomes 0. The caller keeps the tensors alive."""
    return address, len(arguments), *map(_word, arguments)


def _word(argument: Tensor | int | float | None) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return 0 if argument is None else argument.data_ptr()


@dataclass(frozen=True)
class KernelStage:
    tasks: int
    calls: tuple[Call, ...]  # a task makes them all, in order
    waits: bool = True  # if not, it may run beside the stage before
    by_row: bool = False  # task i touches only row i, so such stages in succession are fused into one

    @classmethod
    def rows(cls, count: int, *calls: Call) -> "KernelStage":
        return cls(count, calls, by_row=True)


class Program:
    def __init__(self, stages: Sequence[KernelStage]) -> None:
        self.stages = _fused(stages)
        words, first, after = [0] * _STAGES, 0, 0
        for stage in self.stages:
            after = first if stage.waits else after
            calls = [word for each in stage.calls for word in each]
            words += [first, first + stage.tasks, after, _CALLS + len(calls), *calls]
            first += stage.tasks
        words[_TOTAL] = first
        self._words = array("q", words)

    def __call__(self) -> None:
        words = self._words
        words[_TAKEN] = words[_DONE] = 0
        _thread_team()(words.buffer_info()[0], max(min(torch.get_num_threads(), words[_TOTAL]), 1))


def _fused(stages: Sequence[KernelStage]) -> list[KernelStage]:
    fused: list[KernelStage] = []
    for stage in stages:
        if fused and stage.by_row and fused[-1].by_row and fused[-1].tasks == stage.tasks:
            fused[-1] = replace(fused[-1], calls=fused[-1].calls + stage.calls)
        else:
            fused.append(stage)
    return fused


@functools.cache
def _thread_team() -> Callable[[int, int], None]:
    """Runs a program on a number of threads. They are torch's own where possible: those spin for a while after each
    of its operations, and would take the cores from any others."""
    worker = address_of(work, ISAS[-1])
    alone = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(worker)
    parallel = _openmp()
    pool = ThreadPoolExecutor(os.cpu_count(), "kernels")

    def run(program: int, threads: int) -> None:
        arguments = ctypes.c_int64(program)
        if parallel is not None and threads > 1:
            # Always the whole team, since OpenMP ends the threads that a smaller one leaves over.
            parallel(worker, ctypes.addressof(arguments), torch.get_num_threads(), 0)
            return
        helpers = [pool.submit(alone, ctypes.addressof(arguments), 0) for _ in range(threads - 1)]
        alone(ctypes.addressof(arguments), 0)
        for helper in helpers:
            helper.result()

    return run


def _openmp() -> Callable[[int, int, int, int], None] | None:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def work(c: Code, unused: Value, program: Value) -> None:
    """The kernel that every thread runs: it takes tasks until none is left."""

    def word(base: Value, index: int) -> Value:
        return c.load(base + 8 * index, I64)

    def count(index: int, order: str) -> Value:
        return c.wrap(c.builder.atomic_rmw("add", c.pointer(program + 8 * index, I64), I64(1), order))

    stage, task = c.variable(program + 8 * _STAGES), c.variable(count(_TAKEN, "monotonic"))
    for _ in c.repeat(lambda: task.value < word(program, _TOTAL)):
        for _ in c.repeat(lambda: task.value >= word(stage.value, _END)):
            stage.value += word(stage.value, _SIZE) * 8
        _wait(c, program + 8 * _DONE, word(stage.value, _AFTER))
        at = c.variable(stage.value + 8 * _CALLS)
        for _ in c.repeat(lambda at=at: at.value < stage.value + word(stage.value, _SIZE) * 8):
            kernel = c.pointer(word(at.value, 0), ir.FunctionType(ir.VoidType(), [I64, I64]))
            c.builder.call(kernel, [(at.value + 16).raw, (task.value - word(stage.value, _FIRST)).raw])
            at.value += word(at.value, 1) * 8 + 16
        count(_DONE, "release")
        task.value = count(_TAKEN, "monotonic")


def _wait(c: Code, counter: Value, wanted: Value) -> None:
    spins = c.variable(c.constant(0))
    for _ in c.repeat(lambda: c.wrap(c.builder.load_atomic(c.pointer(counter, I64), "acquire", 8)) < wanted):
        spins.value += 1
        if c.triple.startswith("x86"):
            c.call("llvm.x86.sse2.pause", ir.VoidType())
        if "windows" not in c.triple:
            with c.when(spins.value > _PATIENCE):
                c.call("sched_yield", I32)
