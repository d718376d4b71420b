"""The kernels for EXL3: weights are decoded in registers, and multiplied in float32.

A tile's ring of bits is cut into 8 *arcs* of 32 values, and arc i holds columns i and i + 8. Each lane follows one arc,
so all lanes shift alike at any rate. A panel is two tiles side by side. For each 16 rows it has an arc's words for 16
lanes, and at half rates a last word of 16 bits.
"""

from collections.abc import Iterator

from kodkod.kernels.cpu.jit.arithmetic import TILE, dot, fma, from_half, hadamard, multiply_tile
from kodkod.kernels.cpu.jit.code import F32, I16, I32, Code, Value, joined
from kodkod.kernels.cpu.jit.tiling import block_of
from kodkod.kernels.ops.weights import (
    HADAMARD_BLOCK,
    HALVES_FLIP,
    HALVES_MASK,
    INCREMENTS,
    MUL1_BIAS,
    MUL1_STEP,
    MULTIPLIERS,
    Codebook,
)

ARCS = 16
_AHEAD = 2048  # bytes
FINE = 4  # mul1's values are kept as whole numbers of this fraction of a step, which is enough for their offset
OFFSET = round(FINE * (1024 + MUL1_BIAS / MUL1_STEP))


def gain(codebook: Codebook) -> float:
    """What the decoded values are to be multiplied by."""
    return MUL1_STEP / FINE if codebook == "mul1" else 1.0


def rotate_inputs(c: Code, row: Value, x: Value, pitch: Value, width: Value, scales: Value, out: Value) -> None:
    """out [rows, depth]: x times the FP16 scales, padded with zeros and transformed."""
    depth = (width + (HADAMARD_BLOCK - 1)) & -HADAMARD_BLOCK
    source, target = x + row * pitch, out + row * depth * 4
    c.store(target + (depth - HADAMARD_BLOCK) * 4, c.constant(0.0, F32, HADAMARD_BLOCK))
    for at, lanes in c.strips(0, width, c.isa.lanes):
        c.store(
            target + at * 4, c.load(source + at * 4, F32, lanes) * from_half(c, c.load(scales + at * 2, I16, lanes))
        )
    for at in c.range(target, target + depth * 4, 4 * HADAMARD_BLOCK):
        c.store(at, hadamard(c, c.load(at, F32, HADAMARD_BLOCK)))


def rotate_outputs(c: Code, row: Value, out: Value, columns: Value, scales: Value, bias: Value, *, gain: float) -> None:
    """Finishes a row of `multiply_trellis` in place. A `bias` of 0 is none."""
    lanes = [(column & ~24) | (column & 8) << 1 | (column & 16) >> 1 for column in range(HADAMARD_BLOCK)]
    for at in c.range(0, columns, HADAMARD_BLOCK):
        place = out + (row * columns + at) * 4
        rotated = hadamard(c, c.load(place, F32, HADAMARD_BLOCK).pick(lanes)) * gain
        c.store(place, rotated * from_half(c, c.load(scales + at * 2, I16, HADAMARD_BLOCK)))
        with c.when(bias > 0):
            c.store(place, c.load(place, F32, HADAMARD_BLOCK) + c.load(bias + at * 4, F32, HADAMARD_BLOCK))


def multiply_trellis(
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
    codebook: Codebook,
    pair_bits: int,
) -> None:
    """out [rows, panels * TILE] = x [rows, depth] @ the inner matrix, with a panel's columns in the order of its arcs.
    One row is multiplied as it is decoded, and several share a decoded tile. Both add in the same order."""
    (first, stop), own_panels = block_of(task, rows, panels, parts)
    inputs, tile = x + first * depth * 4, c.stack(4 * HADAMARD_BLOCK * TILE)
    for panel in c.range(*own_panels):
        place = out + (first * panels + panel) * (4 * TILE)

        def decoded(k: Value, panel: Value = panel) -> Iterator[tuple[int, int, Value]]:
            for row, side, window, shift in windows(c, arcs + (panel * depth + k) * (2 * pair_bits), pair_bits):
                yield row, side, _value(c, (window >> shift) & 0xFFFF, codebook)

        with c.when((stop - first).equals(1)):
            sums = [c.variable(c.constant(0.0, F32, ARCS)) for _ in range(2)]
            for k in c.range(0, depth, 16):
                for row, side, values in decoded(k):
                    sums[side].value = fma(c, values, c.load(inputs + (k + row) * 4, F32), sums[side].value)
            c.store(place, joined([total.value for total in sums]))
        with c.when(stop - first > 1):
            for index in c.range(0, stop - first):
                c.store(place + index * panels * (4 * TILE), c.constant(0.0, F32, TILE))
            for block in c.range(0, depth, HADAMARD_BLOCK):
                for k in c.range(0, HADAMARD_BLOCK, 16):
                    for row, side, values in decoded(block + k):
                        c.store(tile + ((k + row) * TILE + side * ARCS) * 4, values)
                outputs, given = (place, panels * (4 * TILE)), (inputs + block * 4, depth * 4)
                multiply_tile(c, outputs, given, tile, stop - first, HADAMARD_BLOCK, adding=True)


def windows(c: Code, at: Value, pair_bits: int) -> Iterator[tuple[int, int, Value, int]]:
    """16 rows of a panel, in order: the row, which of an arc's two columns, 32 bits that hold its state, and where."""
    c.prefetch(at + _AHEAD, 2 * ARCS * pair_bits)
    words = [c.load(at + 4 * ARCS * word, I32, ARCS) for word in range(pair_bits // 2)]
    if pair_bits % 2:
        words.append(c.load(at + 4 * ARCS * len(words), I16, ARCS).widen(I32) << 16)
    last = words[-1] >> 16 if pair_bits % 2 else words[-1]
    words.insert(0, last.pick([(lane & 8) | (lane - 1) % 8 for lane in range(ARCS)]))  # the ring's arc before
    for row in range(16):
        for side in range(2):
            index = row % 8 // 2 * 8 + side * 4 + row // 8 * 2 + row % 2
            end = (index + 1) * pair_bits // 2  # a state is the 16 bits before it. Words read top bit first
            word, used = 1 + (end - 1) // 32, (end - 1) % 32 + 1
            window = words[word] if used >= 16 else (words[word - 1] << 16) | (words[word] >> 16)
            yield row, side, window, (32 if used >= 16 else 16) - used


def _value(c: Code, state: Value, codebook: Codebook) -> Value:
    hashed = state * MULTIPLIERS[codebook] + INCREMENTS[codebook]
    if codebook == "mul1":
        return dot(c, hashed.like(OFFSET), [(hashed, c.constant(FINE * 0x01010101, I32))], 255, FINE).to(F32)
    # Both halves are normal FP16 numbers with fixed top bits of the exponent, so shifting makes float32 of them.
    mask = 1 << 31 | (HALVES_MASK & 0x7FFF) << 13
    flip = ((HALVES_FLIP & 0x7FFF) << 13) + (112 << 23)
    high, low = ((half.signed_shift(3) & mask) ^ flip for half in (hashed, hashed << 16))
    return high.view(F32) + low.view(F32)
