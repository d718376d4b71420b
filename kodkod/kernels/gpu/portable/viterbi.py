"""The trellis search in Triton. `kernels.viterbi` describes the method.

A program takes one tile at a time. Its two rows of costs, and the best choice at each step and overlap, are in global
memory: at 1 bit they are far too large for shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import Target, launch

_SCRATCH_BYTES = 1 << 29
_SHAPE = 4096, 1024  # the candidates that a program weighs at once, and the most overlaps among them


class TritonSearch:
    def __init__(self, values: Tensor, bits: tuple[int, int]) -> None:
        self._values, self._bits = values, bits
        overlaps = 1 << (16 - bits[0])
        programs = min(4 * Target.of(values.device).multiprocessors, _SCRATCH_BYTES // (256 * overlaps))
        self._costs = values.new_empty((programs, 2, overlaps), dtype=torch.float32)
        self._choices = values.new_empty((programs, 256, overlaps), dtype=torch.uint8)

    def __call__(self, tiles: Tensor) -> Tensor:
        states = torch.empty(tiles.shape, dtype=torch.int32, device=tiles.device)
        arguments = tiles.contiguous(), states, self._values, self._costs, self._choices, len(tiles)
        grid = (min(len(tiles), len(self._costs)),)
        launch(viterbi, grid, *arguments, EVEN=self._bits[0], ODD=self._bits[1], SHAPE=_SHAPE, num_warps=8)
        return states


@triton.jit
def _relax(costs, before, choices, values, target, ENTERING: tl.constexpr, LEAVING: tl.constexpr, SHAPE: tl.constexpr):
    OVERLAPS: tl.constexpr = 1 << (16 - LEAVING)
    ACROSS: tl.constexpr = min(OVERLAPS, SHAPE[1])
    DOWN: tl.constexpr = min(1 << LEAVING, SHAPE[0] // ACROSS)
    for first in range(0, OVERLAPS, ACROSS):
        overlap = first + tl.arange(0, ACROSS)
        least, best = tl.full((DOWN, ACROSS), float("inf"), tl.float32), tl.zeros((DOWN, ACROSS), tl.int32)
        for start in range(0, 1 << LEAVING, DOWN):
            choice = start + tl.arange(0, DOWN)[:, None]
            state = choice * OVERLAPS + overlap[None, :]
            miss = tl.load(values + state).to(tl.float32) - target
            cost = miss * miss + tl.load(before + (state >> ENTERING))
            best, least = tl.where(cost < least, choice, best), tl.minimum(cost, least)
        lowest = tl.min(least, 0)
        tl.store(costs + overlap, lowest)
        tl.store(choices + overlap, tl.min(tl.where(least == lowest[None, :], best, 255), 0).to(tl.uint8))
    tl.debug_barrier()


@triton.jit
def _cheapest(costs, OVERLAPS: tl.constexpr, ACROSS: tl.constexpr):
    least, best = tl.full((ACROSS,), float("inf"), tl.float32), tl.zeros((ACROSS,), tl.int32)
    for first in range(0, OVERLAPS, ACROSS):
        overlap = first + tl.arange(0, ACROSS)
        cost = tl.load(costs + overlap)
        best, least = tl.where(cost < least, overlap, best), tl.minimum(cost, least)
    return tl.min(tl.where(least == tl.min(least, 0), best, OVERLAPS - 1), 0)


@triton.jit(do_not_specialize=["count"])
def viterbi(tiles, states, values, costs, choices, count, EVEN: tl.constexpr, ODD: tl.constexpr, SHAPE: tl.constexpr):
    """Grid: as many programs as `costs` and `choices` have room for."""
    OVERLAPS: tl.constexpr = 1 << (16 - EVEN)
    ACROSS: tl.constexpr = min(OVERLAPS, SHAPE[1])
    costs += tl.program_id(0) * (2 * OVERLAPS)
    choices += tl.program_id(0) * (256 * OVERLAPS)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        seam = tl.full((), 0, tl.int32)
        for lap in range(2):
            first = 128 - 128 * lap
            for start in range(0, OVERLAPS, ACROSS):
                overlap = start + tl.arange(0, ACROSS)
                tl.store(costs + overlap, tl.where(overlap == seam, 0.0, 1e30 * lap))
            tl.debug_barrier()
            for step in range(0, 256, 2):
                index = (first + step) % 256
                target, row = tiles + 256 * tile + index, choices + index * OVERLAPS
                _relax(costs + OVERLAPS, costs, row, values, tl.load(target), EVEN, ODD, SHAPE)
                _relax(costs, costs + OVERLAPS, row + OVERLAPS, values, tl.load(target + 1), ODD, EVEN, SHAPE)
            if lap == 0:
                seam = _cheapest(costs, OVERLAPS, ACROSS)
            for back in range(256 - first):
                index = 255 - first - back
                entering = EVEN + index % 2 * (ODD - EVEN)
                choice = tl.load(choices + index * OVERLAPS + seam).to(tl.int32)
                state = (choice << (16 - EVEN - ODD + entering)) | seam
                tl.store(states + 256 * tile + index, state)
                seam = state >> entering
            tl.debug_barrier()
