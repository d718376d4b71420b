"""Vector mathematics for the kernels, in the instructions that each processor has for it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from kodkod.kernels.cpu.jit.code import F16, F32, I8, I16, I32, I64, Code, Value, joined

ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to a whole number, which the sum's low bits then hold."""

TILE = 32
"""The columns of a tile of decoded values."""

_LARGEST_HALF = 65504.0


def real(argument: Value) -> Value:
    """A kernel's argument that was given as a float."""
    return argument.to(I32).view(F32)


def fma(c: Code, a: Value, b: Value | float, addend: Value | float) -> Value:
    if not c.isa.modern:
        return a * b + addend
    name = "llvm.fma.f32" if a.lanes is None else f"llvm.fma.v{a.lanes}f32"
    return c.call(name, a.raw.type, a, a.like(b), a.like(addend))


def fold(x: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines the lanes, always in the same order."""
    while len(x) % 2 == 0:
        x = combine(*x.parts(len(x) // 2))
    return functools.reduce(combine, (x.lane(index) for index in range(len(x))))


def largest_magnitude(x: Value) -> Value:
    """The largest magnitude among the lanes, or NaN if any lane is."""
    return fold(x.view(I32) & 0x7FFFFFFF, Value.max).view(F32)


def inverse_root(c: Code, x: Value) -> Value:
    return x.like(1.0) / c.call("llvm.sqrt.f32", F32, x)


def exp(c: Code, x: Value) -> Value:
    """e^x, within 3e-7 up to x = 87. It is exactly 1 at 0, and 0 below -60, so that no product with it is subnormal."""
    bounded = x.max(-60.0).min(87.0)
    shifted = fma(c, bounded, math.log2(math.e), ROUNDER)
    power = shifted - ROUNDER
    rest = fma(c, power, 2.1219444e-4, fma(c, power, -0.693359375, bounded))  # the two add up to -log(2)
    series = x.like(1 / 720)
    for order in range(5, -1, -1):
        series = fma(c, series, rest, 1 / math.factorial(order))
    return (series * ((shifted.view(I32) + 127) << 23).view(F32)).unless(x < -60.0, 0.0)


def hadamard(c: Code, x: Value) -> Value:
    """The orthonormal Walsh-Hadamard transform across all the lanes."""
    lanes, stride = range(len(x)), 1
    while stride < len(x):
        signs = x.like([-1.0 if lane & stride else 1.0 for lane in lanes])
        x, stride = fma(c, x, signs, x.pick([lane ^ stride for lane in lanes])), 2 * stride
    return x * (1 / math.sqrt(len(x)))


def from_half(c: Code, bits: Value) -> Value:
    if c.isa.modern:
        return bits.view(F16).to(F32)
    word = bits.widen(I32)
    size = (word & 0x7FFF) << 13
    value = (size.view(F32) * 2.0**112).view(I32).unless(size >= 0x7C00 << 13, size | 0x7F800000)
    return (value | (word >> 15 << 31)).view(F32)


def to_half(c: Code, x: Value) -> Value:
    """The bits of the nearest FP16 number that is not infinite."""
    x = x.max(-_LARGEST_HALF).min(_LARGEST_HALF)
    if c.isa.modern:
        return x.to(F16).view(I16)
    size = x.view(I32) & 0x7FFFFFFF
    normal = (size + ((size >> 13) & 1) + (0xFFF - (112 << 23))) >> 13
    subnormal = (size.view(F32) + 0.5).view(I32) & 0x7FF
    half = normal.unless(size < 113 << 23, subnormal).unless(size > 0x7F800000, 0x7E00)
    return (half | (x.view(I32) >> 31 << 15)).to(I16)


def dot(c: Code, total: Value, terms: Sequence[tuple[Value, Value]], largest: int, factor: int = 127) -> Value:
    """To each lane of `total`, adds the exact dot product of its four bytes of codes with four signed bytes, for each
    term. The codes, int32 vectors, are at most `largest`. The others are an int32 scalar, and within `factor` of 0."""
    if len(total) > c.isa.lanes:
        cut = [[(part, x) for part in codes.parts(c.isa.lanes)] for codes, x in terms]
        parts = zip(total.parts(c.isa.lanes), *cut, strict=True)
        return joined([dot(c, part, own, largest, factor) for part, *own in parts])
    fitting = 32767 // (2 * largest * factor)  # terms whose sums of two products fit 16 bits
    if c.isa.dot != "vnni" and (largest > 127 if c.isa.dot == "sdot" else not fitting):
        low, high = ([((codes >> shift) & 0x0F0F0F0F, x) for codes, x in terms] for shift in (0, 4))
        return dot(c, total, low, 15, factor) + (dot(c, total.like(0), high, 15, factor) << 4)
    spread = [(codes, codes.like(x)) for codes, x in terms]
    if c.isa.dot in ("vnni", "sdot"):
        for codes, x in spread:
            total = _dot_bytes(c, total, codes, x)
        return total
    for first in range(0, len(terms), fitting):
        products = (multiply_pairs(c, codes, x) for codes, x in spread[first : first + fitting])
        total += add_pairs(c, functools.reduce(operator.add, products))
    return total


def _dot_bytes(c: Code, total: Value, codes: Value, x: Value) -> Value:
    if c.isa.dot == "sdot":
        return c.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.raw.type, total, codes.view(I8), x.view(I8))
    return c.call(f"llvm.x86.avx512.vpdpbusd.{32 * len(total)}", total.raw.type, total, codes, x)


def multiply_pairs(c: Code, codes: Value, x: Value) -> Value:
    """The dot products of neighbouring bytes, unsigned by signed, in 16 bits."""
    if c.isa.dot == "pairs":
        return c.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), codes.view(I8), x.view(I8))
    codes, x = codes.view(I16), x.view(I16)
    return (codes & 0xFF) * (x << 8).signed_shift(8) + (codes >> 8) * x.signed_shift(8)


def add_pairs(c: Code, sums: Value, factors: Value | None = None) -> Value:
    """Adds neighbouring 16-bit lanes, in 32 bits. Only AVX2 takes `factors` for them."""
    if c.isa.dot == "pairs":
        return c.call(
            "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), sums, sums.like(1 if factors is None else factors)
        )
    assert factors is None
    return (sums.view(I32) << 16).signed_shift(16) + sums.view(I32).signed_shift(16)


def look_up(c: Code, table: Sequence[int], codes: Value) -> Value:
    """Replaces each byte of an int32 vector, which is below 16, by that entry of a table of bytes."""
    if len(codes) > c.isa.lanes:
        return joined([look_up(c, table, part) for part in codes.parts(c.isa.lanes)])
    codes = codes.view(I8)
    if c.isa.modern:
        name = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1.v16i8"}[c.isa.lanes]
        return c.call(f"llvm.{name}", codes.raw.type, codes.like([*table] * (len(codes) // 16)), codes).view(I32)
    entries = [codes.like(entry) for entry in table]
    for bit in (1, 2, 4, 8):
        entries = [low.unless((codes & bit) > 0, high) for low, high in zip(entries[::2], entries[1::2], strict=True)]
    return entries[0].view(I32)


def gather_rows(c: Code, table: Value, width: int, indices: Sequence[Value]) -> list[Value]:
    """Looks up each lane of each vector in a table of int32 [rows, `width`], which is 1 or 2. Gives `width` vectors for
    each. It uses plain loads, which on Ice Lake are up to twice as fast as the gather instructions."""
    lanes, size, kind = len(indices[0]), 4 * width, I32 if width == 1 else I64
    places, rows = c.stack(4 * lanes * len(indices)), c.stack(size * lanes * len(indices))
    for at, each in enumerate(indices):
        c.store(places + 4 * lanes * at, each * size)
    for first in c.range(0, lanes * len(indices), 16):
        for at in range(16):
            place = c.load(places + first * 4 + 4 * at, I32).widen(I64)
            c.store(rows + first * size + size * at, c.load(table + place, kind))
    found = [c.load(rows + size * lanes * at, I32, width * lanes) for at in range(len(indices))]
    return [each.pick(range(part, len(each), width)) for each in found for part in range(width)]


RowPointer = tuple[Value, Value | int]
"""Rows of float32 values: the first row's address, and the bytes from one to the next."""


def multiply_tile(
    c: Code,
    out: RowPointer,
    x: RowPointer,
    tile: Value,
    rows: Value,
    depth: Value | int,
    *,
    adding: bool,
    unit: int = 1,
) -> None:
    """out [rows, TILE] = x [rows, depth] @ tile [depth, TILE]. `rows` is a multiple of `unit`.

    Each sum takes its products one by one, in order, so a row's result does not depend on the other rows.
    """
    panel, most = c.isa.panel, 8 if c.isa.registers > 16 else 6
    unit = max(size for size in range(1, most + 1) if unit % size == 0)
    for first, count in c.strips(0, rows, most // unit * unit, unit):
        for column in c.range(0, 4 * TILE, 4 * panel):
            places = [out[0] + (first + row) * out[1] + column for row in range(count)]
            sums = [c.variable(c.load(at, F32, panel) if adding else c.constant(0.0, F32, panel)) for at in places]
            inputs = [x[0] + (first + row) * x[1] for row in range(count)]
            for k in c.range(0, depth):
                values = c.load(tile + k * (4 * TILE) + column, F32, panel)
                for total, row in zip(sums, inputs, strict=True):
                    total.value = fma(c, values, c.load(row + k * 4, F32), total.value)
            for total, at in zip(sums, places, strict=True):
                c.store(at, total.value)
