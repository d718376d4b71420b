"""A batch's product with FP16 sums, straight from the packed weights.

Decoded tiles would cost so few rows more in traffic than in arithmetic. A program takes 32 rows and two strips, with
four warps on each strip's depth. The two strips' warps find each other's inputs in the L1 cache.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import own_matrix, to_half
from kodkod.kernels.gpu.prefill.rows import scaled_rows
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.gpu.tuned import fp16_sums, split_k
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, STRIP, TRIP
from kodkod.kernels.ops.weights import MAX_SPLITS
from kodkod.system.units import ceil_div

_ROWS, _COLUMNS, _ROUND = 32, 2 * STRIP, 4 * TRIP
_ENDS = 2  # what starting and ending a program costs, in rounds


@triton.jit
def _add_tile(sums, TILE: tl.constexpr):
    """As `split_k.add_tile`, for two strips that alternate among the warps."""
    values = sums[0][TILE] + sums[1][TILE] + sums[2][TILE] + sums[3][TILE]
    for _ in tl.static_range(4):
        joined = ()
        for index in tl.static_range(len(values) // 2):
            joined += (tl.join(values[index], values[index + len(values) // 2]),)
        values = joined
    entry = tl.arange(0, 1024)
    column = entry // 512 * 64 + entry // 4 % 4 * 16 + entry // 2 % 2 * 8 + entry // 64 % 8
    return tl.sum(tl.reshape(values[0], (4, 1024)), 0), 8 * TILE + entry // 16 % 4 * 2 + entry % 2, column


@triton.jit(do_not_specialize=["rows", "depth", "split_depth"])
def batch_matmul(
    out,
    matrices,
    rows,
    depth,
    split_depth,
    stride,
    LOOPS: tl.constexpr,
    CODEBOOKS: tl.constexpr,
):
    """out: [splits, rows, stride]. A matrix is its first column in the grid, its columns, its first column in `out`,
    its `ScaledRows`, and what `strip_sums` takes. Grid: blocks of rows, pairs of strips, splits."""
    thread, first_row, split = tl.arange(0, 256), 32 * tl.program_id(0), tl.program_id(2)
    matrix = own_matrix(matrices, 128 * tl.program_id(1))
    first_column, lane = 128 * tl.program_id(1) - matrix[0], thread % 32
    strip = tl.minimum(first_column // 64 + thread // 32 % 2, matrix[1] // 64 - 1)
    words, x = matrix[3].to(tl.pointer_type(tl.int32)), ()
    for tile in tl.static_range(4):
        x += (words + tl.minimum(first_row + 8 * tile + lane // 4, rows - 1) * (depth // 2),)
    span, in_strip = (split * split_depth, tl.minimum((split + 1) * split_depth, depth)), thread // 64 * 32 + lane
    sums = fp16_sums.strip_sums(matrix[5:], strip, in_strip, span, x, depth, LOOPS, CODEBOOKS, 4)
    out += (split * rows + first_row).to(tl.int64) * stride + matrix[2] + first_column
    for tile in tl.static_range(4):
        total, row, column = _add_tile(sums, tile)
        total *= tl.load(matrix[4] + tl.minimum(first_row + row, rows - 1))
        stored = (first_row + row < rows) & (first_column + column < matrix[1])
        tl.store(out + row * stride + column, to_half(total) if out.dtype.element_ty == tl.float16 else total, stored)


@dataclass(frozen=True)
class BatchProduct:
    """A `Candidate` that takes one launch for all the matrices, after one to scale each of their inputs."""

    matrices: Sequence[tuple[object, ...]]  # each as `strip_sums` takes it
    format: Mapping[str, object]  # and its constants
    columns: Sequence[int]
    depth: int
    weight_bound: float
    multiprocessors: int

    def splits(self, rows: int) -> int:
        """The number that ends soonest, if a multiprocessor runs one program at a time."""
        programs = ceil_div(rows, _ROWS) * sum(ceil_div(count, _COLUMNS) for count in self.columns)
        rounds = ceil_div(self.depth, _ROUND)

        def duration(splits: int) -> int:
            return ceil_div(programs * splits, self.multiprocessors) * (ceil_div(rounds, splits) + _ENDS)

        return min(range(1, min(rounds, MAX_SPLITS) + 1), key=duration)

    def multiply(self, inputs: Sequence[Tensor], sums: Tensor, *, disposable: bool) -> None:
        splits, rows, stride = sums.shape
        scaled = {x: scaled_rows(x, self.weight_bound, in_place=disposable) for x in dict.fromkeys(inputs)}
        in_grid = list(itertools.accumulate((ceil_div(n, _COLUMNS) * _COLUMNS for n in self.columns), initial=0))
        places = zip(in_grid, self.columns, itertools.accumulate(self.columns, initial=0), strict=False)
        parts = zip(places, inputs, self.matrices, strict=True)
        matrices = split_k.padded([(*place, *scaled[x], *matrix) for place, x, matrix in parts])
        numbers = rows, self.depth, ceil_div(self.depth, _ROUND * splits) * _ROUND, stride
        grid = ceil_div(rows, _ROWS), in_grid[-1] // _COLUMNS, splits
        launch(batch_matmul, grid, sums, matrices, *numbers, **self.format, num_warps=8, maxnreg=ALL_REGISTERS)
