"""Products with decoded tiles, whose FP16 or integer sums are flushed to FP32 as they go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.gpu.prefill.rows import SUM_DEPTH, ScaledRows
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, TILE_WEIGHTS, column_blocks

_ROWS = _COLUMNS = 128
_GROUP = tl.constexpr(8)  # blocks of rows that run together, and so share their weights in the L2 cache


@triton.jit(do_not_specialize=["rows"])
def tile_matmul(
    out,
    x,
    units,
    tile,
    bias,
    rows,
    columns,
    depth,
    stride,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """out: float16 [rows, stride]. x and units: `ScaledRows`. tile: [columns, depth], of the same type as x. `bias`
    holds one or none. Grid: blocks of the result."""
    INTEGERS: tl.constexpr = x.dtype.element_ty == tl.int8
    STEP: tl.constexpr = 2 * DEPTH if INTEGERS else DEPTH
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    i, j = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, _GROUP)
    m, n, k = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    row = tl.minimum(m, rows - 1)
    x += row.to(tl.int64)[:, None] * depth + k[None, :]
    tile += tl.minimum(n, columns - 1).to(tl.int64)[None, :] * depth + k[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(depth, STEP)):
        if INTEGERS:
            unit = tl.load(units + step * rows + row)
            # In two halves, since Triton would carry a lone product's operands to the next step byte by byte.
            whole = tl.dot(tl.load(x), tl.load(tile), out_dtype=tl.int32)
            whole = tl.dot(tl.load(x + DEPTH), tl.load(tile + DEPTH), whole, out_dtype=tl.int32)
            sums += whole.to(tl.float32) * unit[:, None]
        else:
            inside = k < depth - step * DEPTH
            inputs, weights = tl.load(x, inside[None, :], other=0.0), tl.load(tile, inside[:, None], other=0.0)
            sums += tl.dot(inputs, weights, out_dtype=tl.float16)
        x += STEP
        tile += STEP
    if not INTEGERS:
        sums *= tl.load(units + row)[:, None]
    if len(bias) > 0:
        sums += tl.load(bias[0] + n, n < columns)[None, :]
    stored = (m < rows)[:, None] & (n < columns)[None, :]
    tl.store(out + m.to(tl.int64)[:, None] * stride + n[None, :], to_half(sums), stored)


def multiply_tile(x: ScaledRows, tile: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """tile: contiguous [columns, depth]. out: float16 [rows, columns], which saturates."""
    (rows, columns), depth = out.shape, tile.shape[1]
    operands = out, *x, tile, () if bias is None else (bias,), rows, columns, depth, out.stride(0)
    shape = _ROWS, _COLUMNS, HADAMARD_BLOCK // 2 if tile.dtype == torch.int8 else SUM_DEPTH
    grid = (triton.cdiv(rows, _ROWS) * triton.cdiv(columns, _COLUMNS),)
    launch(tile_matmul, grid, *operands, *shape, num_warps=8, num_stages=3)


@dataclass(frozen=True)
class TileProduct:
    """A `Candidate` that decodes each matrix once, a tile at a time."""

    columns: Sequence[int]  # of each matrix, padded
    convert: Callable[[Tensor, bool], ScaledRows]  # takes inputs, and whether it may overwrite them
    expand: Callable[[int, int, Tensor], None]  # as `PackedMatrices.expand`, into the type of the converted inputs
    tile_weights: int = TILE_WEIGHTS

    def splits(self, rows: int) -> int:
        return 1

    def multiply(self, inputs: Sequence[Tensor], sums: Tensor, *, disposable: bool) -> None:
        outs = sums[0].split_with_sizes(list(self.columns), dim=1)
        for x in dict.fromkeys(inputs):
            readers = {index: out for index, out in enumerate(outs) if inputs[index] is x}
            self._multiply_all(self.convert(x, disposable), readers)

    def _multiply_all(self, x: ScaledRows, outs: dict[int, Tensor]) -> None:
        depth = x.values.shape[1]
        tiles = {index: list(column_blocks(depth, out.shape[1], self.tile_weights)) for index, out in outs.items()}
        scratch = x.values.new_empty(max(own[0].stop for own in tiles.values()), depth)
        for index, out in outs.items():
            for columns in tiles[index]:
                tile = scratch[: columns.stop - columns.start]
                self.expand(index, columns.start, tile)
                multiply_tile(x, tile, out[:, columns])
