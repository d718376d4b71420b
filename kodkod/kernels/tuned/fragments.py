"""How a warp walks a matrix, whatever the format.

A warp owns a *strip* of 64 columns and takes 64 rows of it a *trip*. In a trip, lane (g, t) has rows 16t to 16t + 15
as four runs of 32 weights: run e is columns 16e + g and 16e + g + 8. Weights are the instruction's A operand, so eight
rows of activations come with each one, and a lane's share of those is 16 consecutive values of row g.

A decoded run is a tuple of registers: entry 2i is column g and entry 2i + 1 column g + 8, at the i-th step along the
rows. Each four entries are then an A operand as they stand.
"""

import triton
import triton.language as tl

from kodkod.kernels.launch import Target
from kodkod.kernels.tuned.ptx import load4, mma_bytes, mma_f16, store4

STRIP = TRIP = 64
MAX_REGISTERS = 128  # left to itself, the assembler saves registers by spilling, or by sinking loads into the loop
ALL_REGISTERS = 255  # for kernels that would spill under that limit


def trips_per_split(target: Target, strips: int, trips: int) -> int:
    """Splits the depth until the card is full: a power of two from 4 to 64 trips. The row count plays no part, so a
    row's sum does not depend on how many others are with it."""
    return min(64, max(4, triton.next_power_of_2(triton.cdiv(strips * trips, target.warps))))


@triton.jit
def place(program, strips, WARPS: tl.constexpr):
    """Each thread's strip and lane. Spare warps of the last program repeat the last strip."""
    thread = tl.arange(0, 32 * WARPS)
    return tl.minimum(program * WARPS + thread // 32, strips - 1), thread % 32


@triton.jit
def zero_sums(lane, TILES: tl.constexpr, DTYPE: tl.constexpr):
    """sums[run][tile of 8 activation rows] is a C operand."""
    zero = tl.zeros_like(lane).to(DTYPE)
    tiles = ()
    for _ in tl.static_range(TILES):
        tiles += ((zero, zero, zero, zero),)
    return tiles, tiles, tiles, tiles


@triton.jit
def activation_offsets(lane, first_row, rows, row_words, TILES: tl.constexpr, WORDS: tl.constexpr):
    """Where each tile's WORDS words start in trip 0. Lanes past the last row repeat it, which costs no traffic."""
    offsets = ()
    for tile in tl.static_range(TILES):
        offsets += (tl.minimum(first_row + 8 * tile + lane // 4, rows - 1) * row_words + lane % 4 * WORDS,)
    return offsets


@triton.jit
def load_activations(x, offsets, WORDS: tl.constexpr):
    tiles = ()
    for tile in tl.static_range(len(offsets)):
        words = ()
        for quad in tl.static_range(WORDS // 4):
            words += load4(x + offsets[tile] + 4 * quad)
        tiles += (words,)
    return tiles


@triton.jit
def accumulate(run, activations, sums, BYTES: tl.constexpr, TURING: tl.constexpr):
    """Adds a decoded run's products to its sums for every tile."""
    result = ()
    for tile in tl.static_range(len(sums)):
        c = sums[tile]
        for step in tl.static_range(len(run) // 4):
            a = (run[4 * step], run[4 * step + 1], run[4 * step + 2], run[4 * step + 3])
            b = (activations[tile][2 * step], activations[tile][2 * step + 1])
            c = mma_bytes(a, b, c, TURING) if BYTES else mma_f16(a, b, c, TURING)
        result += (c,)
    return result


@triton.jit
def store_sums(out, sums, strip, lane, first_row, rows, columns):
    """out: float32 [rows, columns]."""
    for tile in tl.static_range(len(sums[0])):
        for parity in tl.static_range(2):
            row = first_row + 8 * tile + lane % 4 * 2 + parity
            pointer = out + row * columns + strip * 64 + lane // 4
            for run in tl.static_range(4):
                tl.store(pointer + 16 * run, sums[run][tile][parity], row < rows)
                tl.store(pointer + 16 * run + 8, sums[run][tile][2 + parity], row < rows)


@triton.jit
def store_run(out, run, RUN: tl.constexpr, strip, lane, trip, row_words):
    """Writes 16 decoded h2 into out, float16 [columns, depth] seen as uint32."""
    for half in tl.static_range(2):
        pointer = out + (strip * 64 + 16 * RUN + 8 * half + lane // 4) * row_words + trip * 32 + lane % 4 * 8
        for quad in tl.static_range(2):
            store4(
                pointer + 4 * quad,
                (run[8 * quad + half], run[8 * quad + 2 + half], run[8 * quad + 4 + half], run[8 * quad + 6 + half]),
            )
