"""Each head's two small products: its queries to the latent's width, and its sum of latents to its value.

A program takes ROWS rows. Spare ones repeat the last.
"""

import math

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.operands import emit, finish
from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.gpu.latent.pages import covering, turned

ROWS = tl.constexpr(16)


@triton.constexpr_function
def _latest_start(width):
    """The furthest into a Hadamard block that a head begins."""
    return 128 - math.gcd(width, 128)


@triton.jit(do_not_specialize=["positions", "splits", "rows"])
def absorb_queries(out, q, splits, rows, up, positions, cos, sin, gains, L: tl.constexpr, COLUMNS: tl.constexpr):
    """Finishes the queries, which are the first matrix of `q`. out: float16 [rows, heads, stored_rank + stored_rotary].
    Grid: blocks of the latent's COLUMNS, and one for the rotary part; heads; blocks of rows."""
    WIDTH: tl.constexpr = L.plain_dim + L.rotary_dim
    head, row = tl.program_id(1), ROWS * tl.program_id(2) + tl.arange(0, ROWS)[:, None]
    real, row = row < rows, tl.minimum(row, rows - 1)
    start, window = head * WIDTH, tl.arange(0, covering(_latest_start(WIDTH) + WIDTH))
    position = tl.load(positions + row)
    x = finish(q, 0, tl.where(real, splits, 0), rows, row, start // 128 * 128 + window[None, :])
    gain = 1.0 if gains is None else tl.load(gains + position)
    out += (row.to(tl.int64) * L.heads + head) * (L.stored_rank + L.stored_rotary)
    if tl.program_id(0) * COLUMNS < L.stored_rank:
        dim, column = window - start % 128, tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        own, inside = (dim >= 0) & (dim < L.plain_dim), column < L.stored_rank
        first = head * (L.plain_dim + L.value_dim)
        weights = tl.load(up + (first + dim[:, None]) * L.stored_rank + column, own[:, None] & inside, other=0.0)
        absorbed = tl.dot(tl.where(own[None, :], x, 0.0).to(tl.float16), weights)
        tl.store(out + column, to_half(absorbed * gain), real & inside)
    else:
        turning = tl.arange(0, L.rotary_block)[None, :]
        rotary = turned(x, start % 128 + L.plain_dim, position, cos, sin, L)
        tl.store(out + L.stored_rank + turning, to_half(rotary * gain), real & (turning < L.stored_rotary))


@triton.jit(do_not_specialize=["rows"])
def project_values(merged, rows, up, input_buffers, L: tl.constexpr):
    """Emits the heads' values side by side, as the next product's inputs. merged: float16 [rows, heads, stored_rank].
    Grid: 128 outputs, blocks of rows."""
    DEPTH: tl.constexpr = 64 if L.stored_rank % 64 == 0 else 32
    start, row = 128 * tl.program_id(0), tl.minimum(ROWS * tl.program_id(1) + tl.arange(0, ROWS)[:, None], rows - 1)
    n, dim = start + tl.arange(0, 128)[:, None], tl.arange(0, DEPTH)[None, :]
    values = tl.zeros((ROWS, 128), tl.float32)
    for head in range(start // L.value_dim, tl.minimum((start + 127) // L.value_dim + 1, L.heads)):
        sums = merged + (row.to(tl.int64) * L.heads + head) * L.stored_rank + dim
        weights = up + ((head + 1) * L.plain_dim + n) * L.stored_rank + dim
        for k in range(0, L.stored_rank, DEPTH):
            own = tl.load(weights + k, n // L.value_dim == head, other=0.0)
            values = tl.dot(tl.load(sums + k), tl.trans(own), values)
    # Rounded first, a value times its input scale is exact, so repeated rows store the same bits.
    emit(input_buffers, to_half(values).to(tl.float32), L.heads * L.value_dim, row, start)
