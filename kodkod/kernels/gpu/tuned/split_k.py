"""Split-K: how the warps of a program, and the programs of a launch, add up to one result.

A program takes one strip of one matrix, and one split of its depth. Its warps take consecutive trips, a *round* at a
time, and add up their sums at the end. With a fused epilogue, the program then draws a ticket for its 128 columns.
Whoever draws the last one knows that all their sums are written, and runs the epilogue on them. Nobody waits, and
the order of additions does not depend on who is last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.epilogue import epilogue_tile
from kodkod.kernels.gpu.fusion.first_reads import start_dependent
from kodkod.kernels.gpu.fusion.operands import herald
from kodkod.kernels.gpu.fusion.primitives import is_last, log2, own_matrix
from kodkod.kernels.gpu.runtime.launch import Target
from kodkod.kernels.gpu.tuned.fragments import STRIP
from kodkod.kernels.ops.weights import MAX_SPLITS

_MATRICES = 3
_PROGRAM_ROWS = 128  # a guess at what a program's start and end cost, as rows of its strip
_LEAST_ROWS = 256  # of depth for each split, which the planner's estimate of the sums counts on
_Item = TypeVar("_Item")


class Spans(NamedTuple):
    """Each split takes `size` steps, and the first `longer` of them one more. The last ends with the depth."""

    count: int
    size: int
    longer: int
    step: int  # the rows that a warp takes at a time

    def end(self, split: int) -> int:
        """The row after a split, which may be past the depth."""
        return self.step * ((split + 1) * self.size + min(split + 1, self.longer))


def padded(matrices: Sequence[_Item]) -> tuple[_Item, ...]:
    """Repeats the last matrix, so that projections of one, two and three matrices share a compiled kernel."""
    return (*matrices, *[matrices[-1]] * (_MATRICES - len(matrices)))


def split_depth(target: Target, depth: int, columns: int, warp_rows: int) -> int:
    """The rows of a split: whole rounds, and few enough to fill the card. The number of activation rows plays no
    part, so a row's sum does not depend on how many others are with it."""
    warps = target.tuning.matmul_warps
    wanted = target.multiprocessors * target.tuning.split_fill // (columns // STRIP * warps)
    return math.ceil(depth / (warps * warp_rows * min(max(wanted, 1), MAX_SPLITS))) * warps * warp_rows


def whole_rounds(target: Target, depth: int, columns: int, step: int) -> Spans:
    """Spans that keep every warp busy, in no more programs than the card holds at once, if it holds the strips."""
    rows = split_depth(target, depth, columns, step)
    return Spans(math.ceil(depth / rows), rows // step, 0, step)


def equal_spans(target: Target, depth: int, columns: int, step: int) -> Spans:
    """Spans that differ by at most a step, and are as many as leave the busiest multiprocessor the least to do. As with
    `whole_rounds`, the number of activation rows plays no part."""
    steps, strips = math.ceil(depth / step), columns // STRIP

    def busiest(spans: Spans) -> int:
        """Programs start in the order of their splits, so the first multiprocessor gets the longest of each wave."""
        splits = (program // strips for program in range(0, spans.count * strips, target.multiprocessors))
        return sum(step * (spans.size + (split < spans.longer)) + _PROGRAM_ROWS for split in splits)

    fewest, most = whole_rounds(target, depth, columns, step).count, min(MAX_SPLITS, math.ceil(depth / _LEAST_ROWS))
    return min((Spans(count, *divmod(steps, count), step) for count in range(fewest, most + 1)), key=busiest)


def new_tickets(target: Target, columns: int, device: torch.device) -> Tensor:
    """A counter for each 16 rows and 128 columns. A launch leaves them at zero."""
    count = triton.cdiv(target.tuning.direct_rows, 16) * triton.cdiv(columns, 128)
    return torch.zeros(count, dtype=torch.int32, device=device)


@triton.jit
def start_program(matrices, first_reads, column):
    """Comes before any use of memory, and returns the program's matrix. A dependent launch has `first_reads`."""
    if len(first_reads) > 0:
        start_dependent(first_reads[0], column, tl.program_id(2))
    return own_matrix(matrices, column)


@triton.jit
def own_span(size, longer, STEP: tl.constexpr):
    """The start and end of this program's split of `Spans`, in units of which a step has STEP."""
    split = tl.program_id(2)
    return STEP * (split * size + tl.minimum(split, longer)), STEP * (
        (split + 1) * size + tl.minimum(split + 1, longer)
    )


@triton.jit
def add_warps(values):
    """Takes N registers, and returns their sums over the warps: [32 * N], with a lane's N side by side."""
    COUNT: tl.constexpr = len(values)
    for _ in tl.static_range(log2(COUNT)):
        joined = ()
        for index in tl.static_range(len(values) // 2):
            joined += (tl.join(values[index], values[index + len(values) // 2]),)
        values = joined
    return tl.sum(tl.reshape(values[0], (values[0].numel // (32 * COUNT), 32 * COUNT)), 0)


@triton.jit
def add_tile(sums, TILE: tl.constexpr):
    """sums[run][tile] are C operands. Returns one tile's sums over the warps, with the row and the column of each."""
    entry = tl.arange(0, 512)
    column = entry // 4 % 4 * 16 + entry // 2 % 2 * 8 + entry // 64
    row = 8 * TILE + entry // 16 % 4 * 2 + entry % 2
    return add_warps(sums[0][TILE] + sums[1][TILE] + sums[2][TILE] + sums[3][TILE]), row, column


@triton.jit
def store_sums(out, sums, first_row, rows, stride):
    """out: the strip's place in float32 [rows, stride]."""
    for tile in tl.static_range(len(sums[0])):
        total, row, column = add_tile(sums, tile)
        tl.store(out + (first_row + row) * stride + column, total, first_row + row < rows)


@triton.jit
def run_fused_epilogue(epilogue, tickets, column, columns, rows, WARPS: tl.constexpr):
    """`column` is where this program's strip starts among its matrix's `columns`. All the matrices are as wide.
    Grid: blocks of 16 rows, strips, splits."""
    first, splits = column // 128 * 128, tl.num_programs(2)
    arrivals = tl.minimum(columns - first, 128) // 64 * splits * len(epilogue.sums.accumulators)
    counter = tickets + first // 128 * tl.num_programs(0) + tl.program_id(0)
    if is_last(counter, arrivals):
        herald(epilogue.input_buffers, 16 * tl.program_id(0), first, 128)
        tl.store(counter, 0)
        end = tl.minimum(16 * tl.program_id(0) + 16, rows)
        for start in range(16 * tl.program_id(0), end, WARPS):
            row = tl.minimum(start + tl.arange(0, WARPS), end - 1)[:, None]  # spare warps repeat the last row
            epilogue_tile(epilogue, splits, rows, row, first, 128)
