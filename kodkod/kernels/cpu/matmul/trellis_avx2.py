"""EXL3's mul1 codebook on AVX2, which has no byte dot product and multiplies 32 bits slowly.

A lane holds two rows of a column, and hashes, adds up and multiplies both in 16 bits. So inputs are rounded too, to 13
bits. The layout of weights and outputs is that of `trellis_kernels`.
"""

from llvmlite import ir

from kodkod.kernels.cpu.jit.arithmetic import ROUNDER, TILE, add_pairs, fma, largest_magnitude, multiply_pairs
from kodkod.kernels.cpu.jit.code import F32, I16, I32, Code, Value
from kodkod.kernels.cpu.jit.tiling import block_of
from kodkod.kernels.cpu.matmul.trellis_kernels import ARCS, FINE, OFFSET, windows
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, MULTIPLIERS

_LARGEST = 4095.0  # so that a block's sum fits 32 bits
_SCALE = 2 * HADAMARD_BLOCK  # where a block's scale is
_LANES = 8


def round_blocks(c: Code, row: Value, x: Value, depth: Value) -> None:
    """In place, each Hadamard block of float32 becomes int16 values and their scale."""
    for at in c.range(x + row * depth * 4, x + (row + 1) * depth * 4, 4 * HADAMARD_BLOCK):
        values = c.load(at, F32, HADAMARD_BLOCK)
        largest = largest_magnitude(values).max(1e-20)
        c.store(at, fma(c, values, largest.like(_LARGEST) / largest, ROUNDER).view(I32).to(I16))
        c.store(at + _SCALE, largest * (1 / _LARGEST))


def multiply_mul1(
    c: Code,
    task: Value,
    rows: Value,
    panels: Value,
    parts: Value,
    x: Value,
    depth: Value,
    arcs: Value,
    out: Value,
    *,
    pair_bits: int,
) -> None:
    """As `multiply_trellis`, for inputs from `round_blocks`."""
    own_rows, own_panels = block_of(task, rows, panels, parts)
    tile = c.stack(2 * HADAMARD_BLOCK * TILE)
    for panel in c.range(*own_panels):
        for row in c.range(*own_rows):
            c.store(out + (row * panels + panel) * (4 * TILE), c.constant(0.0, F32, TILE))
        for block in c.range(0, depth, HADAMARD_BLOCK):
            for k in c.range(0, HADAMARD_BLOCK, 16):
                _decode(c, arcs + (panel * depth + block + k) * (2 * pair_bits), tile + k * (2 * TILE), pair_bits)
            for first, count in c.strips(*own_rows, 2):
                inputs = [x + ((first + index) * depth + block) * 4 for index in range(count)]
                _multiply(c, tile, inputs, [out + ((first + i) * panels + panel) * (4 * TILE) for i in range(count)])


def _decode(c: Code, at: Value, tile: Value, pair_bits: int) -> None:
    """Writes 16 rows as int16 [8, TILE, 2]."""
    found = {(row, side): (window, shift) for row, side, window, shift in windows(c, at, pair_bits)}
    low, high = MULTIPLIERS["mul1"] & 0xFFFF, MULTIPLIERS["mul1"] >> 16
    for row, side in ((row, side) for row in range(0, 16, 2) for side in range(2)):
        (even, down), (odd, up) = found[row, side], found[row + 1, side]
        lanes = [lane + lane % 2 * 2 * ARCS for lane in range(2 * ARCS)]
        both = (even >> down).view(I16).pick(lanes, (odd << (16 - up)).view(I16))
        for index, states in enumerate(both.parts(2 * _LANES)):
            carry = c.call("llvm.x86.avx2.pmulhu.w", ir.VectorType(I16, 2 * _LANES), states, states.like(low))
            fine = states.like(FINE * 0x0101)
            sums = multiply_pairs(c, states * low, fine) + multiply_pairs(c, states * high + carry, fine)
            c.store(tile + (row // 2 * TILE + side * ARCS + index * _LANES) * 4, sums + OFFSET)


def _multiply(c: Code, tile: Value, inputs: list[Value], outputs: list[Value]) -> None:
    sums = [[c.variable(c.constant(0, I32, _LANES)) for _ in range(TILE // _LANES)] for _ in inputs]
    for first in c.range(0, HADAMARD_BLOCK // 2, 4):
        for pair in (first + step for step in range(4)):
            weights = c.load(tile + pair * (4 * TILE), I16, 2 * TILE).parts(2 * _LANES)
            for own, row in zip(sums, inputs, strict=True):
                both = c.load(row + pair * 4, I32).spread(_LANES).view(I16)
                for total, values in zip(own, weights, strict=True):
                    total.value += add_pairs(c, values, both)
    for own, row, out in zip(sums, inputs, outputs, strict=True):
        for index, total in enumerate(own):
            at = out + 4 * _LANES * index
            c.store(at, fma(c, total.value.to(F32), c.load(row + _SCALE, F32), c.load(at, F32, _LANES)))
