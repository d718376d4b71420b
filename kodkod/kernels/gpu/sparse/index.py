"""The index of `ops.sparse` in Triton. A decode step takes three launches: append, score and choose."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.ops.attention import PagedStep, Rotary
from kodkod.kernels.ops.sparse import SCORE_BYTES, Index, IndexShape, IndexWeights

_INFINITY = tl.constexpr(0x7F800000)
_COMPARED = 2048  # scores at a time, when choosing
_TILE_VALUES = 8192  # of the queries or the keys in a product


class IndexLayout(NamedTuple):
    heads: int
    head_block: int  # rounded up to a power of two
    dim: int
    dim_block: int
    pairs: int
    block: int
    page_size: int
    page_keys: int

    @classmethod
    def of(cls, shape: IndexShape, page_size: int) -> "IndexLayout":
        heads, dim = triton.next_power_of_2(shape.heads), max(triton.next_power_of_2(shape.dim), 16)
        return cls(shape.heads, heads, shape.dim, dim, shape.pairs, shape.block, page_size, shape.page_keys(page_size))


@triton.jit
def _positioned(x, norm, eps, cos, sin, L: tl.constexpr):
    """x: float32 [heads, dim_block], zero past the head. cos and sin: the position's rows."""
    dim = tl.arange(0, L.dim_block)[None, :]
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / L.dim + eps) * tl.load(norm + dim, dim < L.dim, other=0.0)
    turns = dim < 2 * L.pairs
    other = tl.gather(x, tl.broadcast_to((dim + L.pairs) % (2 * L.pairs), x.shape), 1)
    other = tl.where(dim < L.pairs, -other, other) * tl.load(sin + dim % L.pairs, turns, other=0.0)
    return to_half(x * tl.load(cos + dim % L.pairs, turns, other=1.0) + other)


@triton.jit(do_not_specialize=["positions", "slots"])
def append_index(pages, projected, stride, positions, slots, cos, sin, angle_stride, norms, eps, out, L: tl.constexpr):
    """Grid: rows."""
    row, head, dim = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, L.head_block)[:, None],
        tl.arange(0, L.dim_block)[None, :],
    )
    position, slot, inside = tl.load(positions + row), tl.load(slots + row), dim < L.dim
    angles, real = position * angle_stride, inside & (head < L.heads)
    queries = tl.load(projected + row * stride + head * L.dim + dim, real, other=0.0).to(tl.float32)
    queries = _positioned(queries, norms, eps, cos + angles, sin + angles, L)
    tl.store(out + (row * L.heads + head) * L.dim + dim, queries, real)
    page, offset = pages + (slot // L.page_size).to(tl.int64) * (L.page_keys * L.dim) + dim, slot % L.page_size
    keys = projected + row * stride + L.heads * L.dim + dim
    tl.store(page + offset * L.dim, tl.load(keys, inside), inside)
    if position % L.block == L.block - 1:
        back = tl.arange(0, L.block)[:, None]  # another program may not have stored a key of this step yet
        in_step = tl.load(slots + row - back, back <= row, other=-1) == slot - back
        members = tl.load(keys - back * stride, inside & in_step, other=0.0).to(tl.float32)
        members += tl.load(page + (offset - back) * L.dim, inside & ~in_step, other=0.0)
        angles -= (L.block - 1) * angle_stride
        mean = tl.sum(members, 0, keep_dims=True) / L.block
        pooled = _positioned(mean, norms + L.dim, eps, cos + angles, sin + angles, L)
        tl.store(page + (L.page_size + offset // L.block) * L.dim, pooled, inside)


@triton.jit(do_not_specialize=["positions", "tables", "table_stride", "first", "rows", "kept", "width"])
def score_blocks(
    scores,
    pages,
    queries,
    positions,
    tables,
    table_stride,
    first,
    rows,
    kept,
    width,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """scores: float32 [rows, width], for the step's rows from `first` on. A program's ROWS belong to one sequence.
    Grid: groups of rows; splits, which take tiles of BLOCKS in turn."""
    PER_PAGE: tl.constexpr = L.page_size // L.block
    start = tl.program_id(0) * ROWS
    count = (tl.load(positions + first + tl.minimum(start + ROWS, rows) - 1) + 1) // L.block
    if (count > kept) & (tl.program_id(1) * BLOCKS < count):
        line, dim = tl.arange(0, ROWS * HEADS)[:, None], tl.arange(0, L.dim_block)[None, :]
        own = ((first + start + line // HEADS).to(tl.int64) * L.heads + line % HEADS) * L.dim + dim
        q = tl.load(queries + own, (start + line // HEADS < rows) & (line % HEADS < L.heads) & (dim < L.dim), other=0.0)
        row, table = start + tl.arange(0, ROWS)[:, None], tables + (first + start) * table_stride
        for tile in range(tl.program_id(1) * BLOCKS, count, tl.num_programs(1) * BLOCKS):
            block = tile + tl.arange(0, BLOCKS)[:, None]
            page = tl.load(table + block // PER_PAGE, block < count, other=0).to(tl.int64)
            key = pages + (page * L.page_keys + L.page_size + block % PER_PAGE) * L.dim + dim
            products = tl.dot(q, tl.trans(tl.load(key, (block < count) & (dim < L.dim), other=0.0)))
            sums = tl.sum(tl.reshape(tl.maximum(products, 0.0), (ROWS, HEADS, BLOCKS)), 1)
            column = tile + tl.arange(0, BLOCKS)[None, :]
            tl.store(scores + row * width + column, sums, (row < rows) & (column < count))


@triton.jit
def _bits(scores, block, count):
    """Scores are not negative, so their bits have their order. Past the last block, -1."""
    bits = tl.load(scores + block, block < count, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(block < count, tl.minimum(tl.maximum(bits, 0), _INFINITY), -1)


@triton.jit(do_not_specialize=["positions", "first", "kept", "width"])
def choose_blocks(chosen, scores, positions, first, kept, width, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Bisection finds bounds with at least `kept` scores from `low` up and fewer from `high` up, between which the
    scores are all equal or all chosen. Grid: the rows from `first` on."""
    row, lane = first + tl.program_id(0), tl.arange(0, TILE)
    count, out = (tl.load(positions + row) + 1) // BLOCK, chosen + row.to(tl.int64) * (kept + 1)
    scores += tl.program_id(0) * width
    if count <= kept:
        for start in range(0, count + 1, TILE):
            tl.store(out + start + lane, start + lane, start + lane <= count)
    else:
        low, high, above, reached = count * 0, count * 0 + (_INFINITY + 1), count * 0, count
        while (reached > kept) & (high - low > 1):
            middle, counts = low + (high - low) // 2, tl.zeros((TILE,), tl.int32)
            for start in range(0, count, TILE):
                counts += (_bits(scores, start + lane, count) >= middle).to(tl.int32)
            found = tl.sum(counts)
            enough = found >= kept
            low, reached = tl.where(enough, middle, low), tl.where(enough, found, reached)
            high, above = tl.where(enough, high, middle), tl.where(enough, above, found)
        taken, spare = count * 0, kept - above
        for start in range(0, count, TILE):
            bits = _bits(scores, start + lane, count)
            between = (bits >= low) & (bits < high)
            marks = tl.where(bits >= high, 1, 0) + tl.where(between, 1 << 16, 0)  # two counts in one scan
            ranks, totals = tl.cumsum(marks), tl.sum(marks)
            place = taken + (ranks & 0xFFFF) + tl.minimum(ranks >> 16, spare) - 1
            tl.store(out + place, start + lane, (bits >= high) | (between & (ranks >> 16 <= spare)))
            equals = tl.minimum(totals >> 16, spare)
            taken, spare = taken + (totals & 0xFFFF) + equals, spare - equals
        tl.store(out + kept, count)


class TritonIndex(Index):
    def __init__(self, weights: IndexWeights, pages: int, page_size: int, rotary: Rotary, target: Target) -> None:
        super().__init__(weights, pages, page_size, rotary, torch.float16)
        self._layout, self._target = IndexLayout.of(weights.shape, page_size), target

    def append(self, projected: Tensor, step: PagedStep) -> Tensor:
        projected = projected if projected.stride(1) == 1 else projected.contiguous()
        out = projected.new_empty(len(projected), self.shape.heads * self.shape.dim)
        tokens = projected, projected.stride(0), step.positions, step.slots
        tables = *self._angles, self._angles[0].stride(0), self.weights.norms, self.weights.eps
        launch(append_index, (len(out),), self.pages, *tokens, *tables, out, self._layout)
        return out

    def choose(self, queries: Tensor, step: PagedStep) -> Tensor:
        shape, layout, row = self.shape, self._layout, step.decodes
        chosen = step.positions.new_empty(len(queries), shape.kept + 1)
        widest = step.tables.shape[1] * self.page_size // shape.block
        scores = queries.new_empty(min(len(queries) * widest, max(SCORE_BYTES // 4, widest)), dtype=torch.float32)
        values = _TILE_VALUES // 2 if self._target.turing else _TILE_VALUES  # its products take twice the memory
        tile = min(max(values // layout.dim_block, 16), 64)

        def run(rows: range, table: Tensor, stride: int, width: int, together: int, heads: int) -> None:
            for first in rows[:: len(scores) // width]:
                count = min(len(scores) // width, rows.stop - first)
                groups, sizes = triton.cdiv(count, together), (shape.kept, width)
                grid = groups, min(triton.cdiv(4 * self._target.multiprocessors, groups), triton.cdiv(width, tile))
                operands = self.pages, queries, step.positions, table, stride, first, count, *sizes
                launch(score_blocks, grid, scores, *operands, layout, together, heads, tile, num_stages=1)
                scored = scores, step.positions, first, *sizes
                launch(choose_blocks, (count,), chosen, *scored, shape.block, _COMPARED, num_warps=8)

        run(range(row), step.tables, step.tables.stride(0), widest, 1, max(layout.head_block, 16))
        together = max(tile // layout.head_block, 1)
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            run(range(row, row + span.count), table, 0, max(span.length // shape.block, 1), together, layout.head_block)
            row += span.count
        return chosen
