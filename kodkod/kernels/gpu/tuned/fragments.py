"""How a warp walks a matrix, whatever the format.

A warp works on a *strip* of 64 columns, and takes 64 rows of it a *trip*. In a trip, lane (g, t) has rows 16t to
16t + 15 as four runs of 32 weights: run e is columns 16e + g and 16e + g + 8. Weights are the instruction's A operand,
so eight rows of activations come with each one, and a lane's share of those is 16 consecutive values of row g.

A decoded run is a tuple of registers: entry 2i is column g and entry 2i + 1 column g + 8, at the i-th step along the
rows. Each four entries are then an A operand as they stand.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.tuned.ptx import load4, load4_coherent, load4_early, mma_bytes, mma_f16, store4

STRIP = TRIP = 64
MAX_REGISTERS = 128  # left to itself, the assembler saves registers by spilling, or by sinking loads into the loop
ALL_REGISTERS = 255  # for kernels that would spill under that limit


@triton.jit
def zero_sums(lane, TILES: tl.constexpr, DTYPE: tl.constexpr):
    """sums[run][tile of 8 activation rows] is a C operand."""
    zero = tl.zeros_like(lane).to(DTYPE)
    tiles = ()
    for _ in tl.static_range(TILES):
        tiles += ((zero, zero, zero, zero),)
    return tiles, tiles, tiles, tiles


@triton.jit
def activation_rows(x, lane, rows, row_words, TILES: tl.constexpr):
    """Each tile's row of x, seen as int32. Lanes past the last row repeat it, which costs no traffic."""
    words = x.to(tl.pointer_type(tl.int32))
    pointers = ()
    for tile in tl.static_range(TILES):
        pointers += (words + tl.minimum(16 * tl.program_id(0) + 8 * tile + lane // 4, rows - 1) * row_words,)
    return pointers


@triton.jit
def load_words(pointer, COUNT: tl.constexpr, FIRST: tl.constexpr, DEPENDENT: tl.constexpr = False):
    """A loop's FIRST activations follow all its weight loads, and so hold them at its top. Those of a DEPENDENT launch
    are still being written when it starts."""
    words = ()
    for i in tl.static_range(COUNT // 4):
        if FIRST and i == 0:
            words += load4_early(pointer)
        else:
            words += load4_coherent(pointer + 4 * i) if DEPENDENT else load4(pointer + 4 * i)
    return words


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
def store_run(out, run, RUN: tl.constexpr, lane, row_words):
    """Writes 16 decoded h2 into float16 [columns, depth] seen as int32. out: the lane's 16 rows, in the strip's first
    column."""
    for half in tl.static_range(2):
        pointer = out + (16 * RUN + 8 * half + lane // 4) * row_words
        for i in tl.static_range(2):
            store4(
                pointer + 4 * i,
                (run[8 * i + half], run[8 * i + 2 + half], run[8 * i + 4 + half], run[8 * i + 6 + half]),
            )
