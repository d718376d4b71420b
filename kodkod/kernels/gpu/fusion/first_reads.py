"""Prefetching into L2 the weights that a product's programs read first, while the launch before it ends."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, num_threads

from kodkod.kernels.gpu.fusion.primitives import own_matrix

PROGRAM_LINES = 128
"""The cache lines that another kernel prefetches for each program: a round of 8 warps at 4 bits. On 82 multiprocessors
that is 2.7 MB, under half of L2."""

_LINE_WORDS = tl.constexpr(32)
_PROGRAM_LINES = tl.constexpr(PROGRAM_LINES)
_SHARE_LINES = tl.constexpr(8 * PROGRAM_LINES)  # the most that one program asks for, as its requests go one by one


class FirstReads(NamedTuple):
    """Where a product's programs begin. Every integer is a multiple of 16, so their values make no new variants."""

    # For each matrix: its first column, its words, and the word of a strip at which each of MAX_SPLITS splits ends.
    matrices: tuple[tuple[int | Tensor, ...], ...]
    columns: int
    lines: int  # that other kernels prefetch: PROGRAM_LINES for each program that the card runs at first, or none


@triton.jit
def _prefetch(first_reads, column, split, line):
    """A line of the program that takes `split` of the strip at `column`. Lines past its span repeat the last."""
    matrix = own_matrix(first_reads.matrices, column)
    start, end = tl.zeros_like(split), matrix[2]
    for index in tl.static_range(3, len(matrix)):
        start = tl.where(split >= index - 2, matrix[index - 1], start)
        end = tl.where(split >= index - 2, matrix[index], end)
    strip = matrix[1] + ((column - matrix[0]) // 64).to(tl.int64) * matrix[len(matrix) - 1]
    address = strip + tl.minimum(start + line * _LINE_WORDS, end - _LINE_WORDS)
    # Inline assembly must have an output, so this names a register that it never writes.
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.uint32, False, 1)


@triton.jit
def prefetch_share(first_reads, share):
    """One of the shares, counted from 0, in which another kernel's programs prefetch a product's `lines`."""
    strips, end = first_reads.columns // 64, tl.minimum((share + 1) * _SHARE_LINES, first_reads.lines)
    for first in range(share * _SHARE_LINES, end, num_threads()):
        line = tl.minimum(first + tl.arange(0, num_threads()), end - 1)
        program = line // _PROGRAM_LINES
        _prefetch(first_reads, program % strips * 64, program // strips, line % _PROGRAM_LINES)


@triton.jit
def start_dependent(first_reads, column, split):
    """Opens a product's dependent launch. Until the wait, the launch before may still be using any memory but the
    weights: it writes the inputs and tickets, and the allocator may have given its buffers to this one.

    The next launch is let go only after the wait, so that no more than two are ever under way."""
    _prefetch(first_reads, column, split, tl.arange(0, num_threads()))
    gdc_wait()
    gdc_launch_dependents()
