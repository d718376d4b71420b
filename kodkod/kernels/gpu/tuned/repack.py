"""Rearranges an EXL2 or GPTQ matrix from its layout on disk into the fragment order that `grouped` describes.

Torch would take thousands of operations for a large matrix, and temporaries of many times its size.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.runtime.launch import launch
from kodkod.kernels.gpu.tuned.fragments import STRIP
from kodkod.kernels.ops.weights import GroupedWeights

_HALVES, _GROUPS = 4, 16  # that a program takes


def repack_grouped(weights: GroupedWeights) -> tuple[Tensor, Tensor, Tensor]:
    """The words, the nibbles and the scales."""
    source, columns, groups = weights.words.contiguous(), weights.columns, len(weights.nibbles)
    strips = triton.cdiv(columns, STRIP)
    words, nibbles = source.new_empty(strips, len(source) * STRIP), source.new_empty(strips, groups, 8)
    for section, _, rows, _ in weights.spans():
        halves = section.rows // 32
        sizes = rows.start, halves, len(source), columns
        launch(repack_words, (strips, triton.cdiv(halves, _HALVES)), words, source, *sizes, section.bits, _HALVES)
    grid = strips, triton.cdiv(groups, _GROUPS)
    launch(repack_nibbles, grid, nibbles, weights.nibbles.contiguous(), groups, columns, _GROUPS)
    scales = weights.scales[:, None].expand(-1, 2) if weights.zero_offset is None else _by_lane(weights.scales)
    return words, nibbles, scales.contiguous().view(torch.int32)


def _by_lane(per_column: Tensor) -> Tensor:
    """[groups, columns] -> [strip, group, g, run, h]."""
    padded = F.pad(per_column, (0, -per_column.shape[1] % STRIP))
    return padded.view(len(padded), -1, 4, 2, 8).permute(1, 0, 4, 2, 3)


@triton.jit
def _code(words, ROW: tl.constexpr):
    """One of the 32 codes in a column's words."""
    BITS: tl.constexpr = len(words)
    OFFSET: tl.constexpr = ROW * BITS % 32
    code = words[ROW * BITS // 32] >> OFFSET
    if OFFSET + BITS > 32:
        code |= words[ROW * BITS // 32 + 1] << (32 - OFFSET)
    return code & ((1 << BITS) - 1)


@triton.jit
def _plane(pairs, PLANE: tl.constexpr, BITS: tl.constexpr):
    """A word of the run with these 16 pairs, each of which has a code at the bottom of either half."""
    word = tl.zeros_like(pairs[0])
    for pair in tl.static_range(16 * PLANE // BITS, (16 * PLANE + 15) // BITS + 1):
        if pair * BITS < 16 * PLANE:
            word |= (pairs[pair] >> (16 * PLANE - pair * BITS)) & 0x00FF00FF
        else:
            word |= (pairs[pair] & (0xFFFF >> (pair * BITS % 16)) * 0x10001) << (pair * BITS % 16)
    return word


@triton.jit(do_not_specialize=["first_row", "halves", "rows", "columns"])
def repack_words(out, source, first_row, halves, rows, columns, BITS: tl.constexpr, HALVES: tl.constexpr):
    """One section, which starts at `first_row` of the source's `rows`. Grid: strips, blocks of half trips.

    A half trip's rows are (t, step, parity) and a strip's columns (run, h, g). A run's pair 2 * step + h has both
    parities.
    """
    lane, strip = tl.arange(0, 32 * HALVES), tl.program_id(0)
    half, g, run = tl.program_id(1) * HALVES + lane // 32, lane % 32 // 4, lane % 4
    row, column = (first_row + half * BITS).to(tl.int64), strip * 64 + run * 16 + g
    by_column = ()
    for h in tl.static_range(2):
        words, inside = (), (half < halves) & (column + 8 * h < columns)
        for word in tl.static_range(BITS):
            loaded = tl.load(source + (row + word) * columns + column + 8 * h, inside, other=0)
            words += (loaded.to(tl.uint32, bitcast=True),)
        by_column += (words,)
    out += (strip.to(tl.int64) * rows + row) * 64 + g * 8 + run
    for t in tl.static_range(2):
        pairs = ()
        for step in tl.static_range(8):
            for h in tl.static_range(2):
                pairs += (_code(by_column[h], 16 * t + 2 * step) | _code(by_column[h], 16 * t + 2 * step + 1) << 16,)
        for plane in tl.static_range(BITS):
            tl.store(out + plane * 64 + t * 4, _plane(pairs, plane, BITS).to(tl.int32, bitcast=True), half < halves)


@triton.jit(do_not_specialize=["groups", "columns"])
def repack_nibbles(out, source, groups, columns, GROUPS: tl.constexpr):
    """Grid: strips, blocks of groups."""
    lane, strip = tl.arange(0, 8 * GROUPS), tl.program_id(0)
    group, g = tl.program_id(1) * GROUPS + lane // 8, lane % 8
    nibbles = tl.zeros_like(lane)
    for index in tl.static_range(8):  # 2e + h
        inside = (group < groups) & (strip * 8 + index < columns // 8)
        word = tl.load(source + group * (columns // 8) + strip * 8 + index, inside, other=0)
        nibbles |= ((word >> (4 * g)) & 15) << (4 * (index // 2 + 4 * (index % 2)))
    tl.store(out + (strip * groups + group) * 8 + g, nibbles, group < groups)
