"""Experts on the CPU, for activations that are on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kodkod.kernels.ops.experts import Experts
from kodkod.kernels.ops.recording.graph_break import on_host
from kodkod.kernels.reference.linear import saturate

if TYPE_CHECKING:
    from kodkod.kernels.cpu.jit.recording import Recording

BOUND_ROWS = 4
"""Steps up to this size keep their program, and its memory. In larger ones Python's share is small."""


@dataclass(frozen=True)
class _Bound:
    given: Tensor  # [rows, hidden + total]
    program: Callable[[], None]
    result: Tensor
    recording: "Recording"  # owns the temporaries


class OffloadedExperts:
    def __init__(self, experts: Experts, *, on_cpu_backend: bool) -> None:
        self._experts, self._on_cpu_backend = experts, on_cpu_backend
        self._bound: dict[int, _Bound] = {}

    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        both, out = torch.cat([x, scores], dim=1).float(), torch.empty_like(x, dtype=torch.float32)
        on_host(lambda: self._run(both, out))
        return saturate(out, x.dtype)

    def _run(self, both: Tensor, out: Tensor) -> None:
        rows, hidden = out.shape
        if not (self._on_cpu_backend and rows <= BOUND_ROWS):
            out.copy_(self._mix(both.cpu(), hidden))
            return
        if rows not in self._bound:
            self._bound[rows] = self._bind(both.shape, hidden)
        bound = self._bound[rows]
        bound.given.copy_(both)
        bound.program()
        out.copy_(bound.result)

    def _mix(self, both: Tensor, hidden: int) -> Tensor:
        return self._experts(both[:, :hidden], both[:, hidden:])

    def _bind(self, shape: torch.Size, hidden: int) -> _Bound:
        from kodkod.kernels.cpu.jit.recording import Recording  # only now, as it imports numba

        recording = Recording()
        with torch.inference_mode(False), recording.active():
            given = torch.zeros(shape)
            result = self._mix(given, hidden)
        (program,) = recording.cut()
        return _Bound(given, program, result, recording)
