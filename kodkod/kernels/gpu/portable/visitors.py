"""Kernels for matrices that arrive in the CPU's layouts (`cpu/matmul/layouts.py`), as the bytes of a `parcel`.

A launch takes several matrices of one shape. An int32 table has an entry for each, with its widths and the offsets of
its tensors in the parcel. So one variant serves every mix of bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import hadamard, to_half
from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.ops import weights as formats
from kodkod.kernels.ops.weights import HADAMARD_BLOCK, INCREMENTS, MULTIPLIERS, Codebook

_MUL1 = tl.constexpr(MULTIPLIERS["mul1"])
_MASK, _FLIP = tl.constexpr(formats.HALVES_MASK), tl.constexpr(formats.HALVES_FLIP)
_STEP, _BIAS = tl.constexpr(formats.MUL1_STEP), tl.constexpr(formats.MUL1_BIAS)
_ROTATED_ROWS = 8


class SectionEntry(NamedTuple):
    matrix: int
    bits: int
    runs: int  # of 32 rows
    groups: int
    group_shift: int  # log2 of a group's rows
    codes: int
    scales: int
    extras: int
    order: int  # of the section's first row


class TrellisEntry(NamedTuple):
    pair_bits: int
    arcs: int
    input_scales: int
    output_scales: int


_SECTION_FIELDS, _TRELLIS_FIELDS = (tl.constexpr(len(each._fields)) for each in (SectionEntry, TrellisEntry))


@triton.jit
def _at(parcel, field, DTYPE: tl.constexpr):
    return (parcel + tl.load(field)).to(tl.pointer_type(DTYPE))


@triton.jit(do_not_specialize=["in_features", "columns"])
def expand_sections(out, parcel, table, in_features, columns, pitch, AFFINE: tl.constexpr, PANEL: tl.constexpr):
    """out: float16 [matrices, in_features, pitch]. Grid: runs, 128 columns, sections."""
    entry, run = table + tl.program_id(2) * _SECTION_FIELDS, tl.program_id(0)
    bits, runs = tl.load(entry + 1), tl.load(entry + 2)
    if run < runs:
        n = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
        panel, lane = tl.minimum(n, columns - 1) // PANEL, n % PANEL
        dot4 = tl.arange(0, 8)[:, None]
        row = 32 * run + 4 * dot4
        group = row >> tl.load(entry + 4)
        cell = (panel * tl.load(entry + 3) + group) * PANEL + lane
        if AFFINE:
            zero = tl.load(_at(parcel, entry + 7, tl.uint8) + cell).to(tl.int32)
            scale = tl.load(_at(parcel, entry + 6, tl.float16) + cell)
        else:
            zero = 1 << (bits - 1)
            square = tl.load(_at(parcel, entry + 6, tl.uint8) + cell).to(tl.int32) + 1
            scale = square.to(tl.float16) * tl.load(_at(parcel, entry + 7, tl.float32) + group).to(tl.float16)
        # A code lies whole in one byte, or in the string of the top bits that are left in up to three.
        whole = 8 // bits
        pieced, left = dot4 >= whole * bits, tl.maximum(8 - whole * bits, 1)
        width, place = tl.where(pieced, left, 8), (dot4 - whole * bits) * bits
        first, start = (
            tl.where(pieced, place // left, dot4 // whole),
            tl.where(pieced, place % left, dot4 % whole * bits),
        )
        source, words = _at(parcel, entry + 5, tl.int32) + (panel * runs + run) * bits * PANEL + lane, ()
        for index in tl.static_range(3):
            words += (tl.load(source + tl.minimum(first + index, bits - 1) * PANEL) >> (8 - width),)
        target = out + tl.load(entry) * in_features * pitch + n
        for byte in tl.static_range(4):
            string = tl.zeros((8, 128), tl.int32)
            for index in tl.static_range(3):
                string |= ((words[index] >> (8 * byte)) & ((1 << width) - 1)) << (index * width)
            weights = (((string >> start) & ((1 << bits) - 1)) - zero).to(tl.float16) * scale
            feature = tl.load(_at(parcel, entry + 8, tl.int32) + row + byte)
            tl.store(target + feature * pitch, weights, feature >= 0)


@triton.jit
def _arc_half(arc, index, pair_bits):
    """Where a step of a panel has an arc's index-th 16 bits. An odd rate's last ones lie apart from the words."""
    return tl.where(index < pair_bits // 2 * 2, (index // 2 * 16 + arc) * 2 + 1 - index % 2, index * 16 + arc)


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _codeword(state, MULTIPLIER: tl.constexpr, INCREMENT: tl.constexpr):
    hashed = state * tl.full((), MULTIPLIER, tl.uint32) + INCREMENT
    if MULTIPLIER == _MUL1:
        pairs = (hashed & 0x00FF00FF) + ((hashed >> 8) & 0x00FF00FF)
        value = (((pairs & 0xFFFF) + (pairs >> 16) + 1024).to(tl.float32) * _STEP + _BIAS).to(tl.float16)
    else:
        halves = (hashed & tl.full((), _MASK, tl.uint32)) ^ _FLIP
        value = _half(halves) + _half(halves >> 16)
    return value


@triton.jit
def expand_arcs(out, parcel, table, depth, pitch, MULTIPLIER: tl.constexpr, INCREMENT: tl.constexpr):
    """out: float16 [matrices, depth, pitch]. Grid: 128 rows, panels, matrices. An *arc* is 32 values of a tile."""
    entry = table + tl.program_id(2) * _TRELLIS_FIELDS
    pair_bits, k, n = tl.load(entry), tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    last_bit = (k % 8 // 2 * 8 + n % 16 // 8 * 4 + k // 8 * 2 + k % 2 + 1) * pair_bits // 2 - 1
    index, tile = last_bit // 16, n // 16 * 8
    low = _arc_half(tile + n % 8, index, pair_bits)
    high = _arc_half(tile + tl.where(index > 0, n, n + 7) % 8, tl.where(index > 0, index, pair_bits) - 1, pair_bits)
    for step in range(8):
        row = tl.program_id(0) * 128 + 16 * step
        arcs = _at(parcel, entry + 1, tl.uint16) + (tl.program_id(1) * depth + row) * pair_bits
        string = (tl.load(arcs + high).to(tl.uint32) << 16) | tl.load(arcs + low).to(tl.uint32)
        weights = _codeword((string >> (15 - last_bit % 16).to(tl.uint32)) & 0xFFFF, MULTIPLIER, INCREMENT)
        tl.store(out + (tl.program_id(2) * depth + row + k) * pitch + tl.program_id(1) * 32 + n, weights)


@triton.jit(do_not_specialize=["rows"])
def rotate_blocks(out, x, parcel, table, rows, width, pitch, INPUTS: tl.constexpr, ROWS: tl.constexpr):
    """EXL3's transform of INPUTS, or of outputs, from x [matrices, rows, width] into out [matrices, rows, pitch].
    Grid: blocks of rows, 128 columns, matrices."""
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    n = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    row = (tl.program_id(2) * rows + m).to(tl.int64)
    field = table + tl.program_id(2) * _TRELLIS_FIELDS + (2 if INPUTS else 3)
    scales = tl.load(_at(parcel, field, tl.float16) + n)
    values = tl.load(x + row * width + n, (m < rows) & (n < width), other=0.0).to(tl.float32)
    values = hadamard(values * scales, 128) if INPUTS else hadamard(values, 128) * scales
    tl.store(out + row * pitch + n, to_half(values), m < rows)


def decode_sections(
    out: Tensor, parcel: Tensor, table: Tensor, runs: int, columns: int, panel: int, affine: bool
) -> None:
    """out: float16 [matrices, in_features, `columns` rounded up to 128]. `runs` are those of the longest section."""
    grid = runs, out.shape[2] // 128, len(table)
    launch(expand_sections, grid, out, parcel, table, out.shape[1], columns, out.shape[2], affine, panel)


def decode_arcs(out: Tensor, parcel: Tensor, table: Tensor, codebook: Codebook) -> None:
    """out: float16 [matrices, depth, columns]."""
    count, depth, columns = out.shape
    grid = depth // 128, columns // 32, count
    launch(expand_arcs, grid, out, parcel, table, depth, columns, MULTIPLIERS[codebook], INCREMENTS[codebook])


def rotate(out: Tensor, x: Tensor, parcel: Tensor, table: Tensor, *, inputs: bool) -> None:
    """x: float16 [matrices, rows, width], without gaps. `out` may be some columns of such a tensor, or be wider."""
    count, rows, width = x.shape
    grid = triton.cdiv(rows, _ROTATED_ROWS), out.shape[2] // HADAMARD_BLOCK, count
    launch(rotate_blocks, grid, out, x, parcel, table, rows, width, out.stride(1), inputs, _ROTATED_ROWS)
