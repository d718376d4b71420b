"""Launching stages, and keeping them so that a step can be run again with its arguments bound."""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kodkod.kernels.cpu.jit.program import KernelStage, Program

_ALIGNMENT = 64


class Recording:
    """The stages of one step after another. Their temporaries share memory, so only one step may run at a time."""

    def __init__(self) -> None:
        self._stages: list[KernelStage] = []
        self._blocks: list[NDArray[np.uint8]] = []
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # by size, a power of two
        self._dropped: list[NDArray[np.uint8]] = []  # which stages since the last barrier may still be reading

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.cut()
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def cut(self) -> list[Callable[[], None]]:
        """The stages since the last cut, as one program, if there are any."""
        stages, self._stages = self._stages, []
        self._release()
        return [Program(stages)] if stages else []

    def add(self, stages: tuple[KernelStage, ...]) -> None:
        self._stages += stages
        if any(stage.waits and not stage.by_row for stage in stages):
            self._release()

    def take(self, shape: tuple[int, ...]) -> Tensor:
        nbytes = 4 * math.prod(shape)
        size = 1 << max(nbytes - 1, 3).bit_length()
        if not self._free[size]:
            self._blocks.append(_aligned(size))
            self._free[size].append(self._blocks[-1])
        block = self._free[size].pop()
        array = block[:nbytes].view(np.float32).reshape(shape)
        weakref.finalize(array, self._dropped.append, block)  # torch holds it for as long as any view lives
        return torch.from_numpy(array)

    def borrowed(self, x: Tensor) -> Tensor:
        """The same memory as a step's result, which other steps stay free to use."""
        for block in self._blocks:
            if 0 <= (offset := x.data_ptr() - block.ctypes.data) < len(block):
                return torch.from_numpy(block[offset:].view(np.float32)).as_strided(x.shape, x.stride())
        return x

    def _release(self) -> None:
        while self._dropped:
            block = self._dropped.pop()
            self._free[len(block)].append(block)


_ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


def _aligned(nbytes: int) -> NDArray[np.uint8]:
    block = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:nbytes]


def temporary(*shape: int) -> Tensor:
    """Float32 memory for stages to write."""
    recording = _ACTIVE.get()
    return torch.empty(shape, dtype=torch.float32) if recording is None else recording.take(shape)


def invoke(*stages: KernelStage) -> None:
    """Runs the stages to their end, and adds them to the active recording, if any."""
    Program(stages)()
    if (recording := _ACTIVE.get()) is not None:
        recording.add(stages)


def dense_rows(x: Tensor) -> Tensor:
    """x as the kernels read it: float32 rows, each without gaps."""
    assert x.dtype == torch.float32 and x.is_cpu
    return x if x.stride(1) == 1 else x.contiguous()


def pitch(x: Tensor) -> int:
    """The bytes from one row to the next."""
    return x.stride(0) * x.element_size()
