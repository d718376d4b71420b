"""Block-quantized matrices in fragment order. A matrix is one int32 tensor, in which each strip has these regions:

    words    [half][plane][g][t % 2][run]   as in `grouped`; but IQ4's and a grid's bytes alternate between two columns
    signs    [half][g][t % 2][run]          runs of one bit
    highs    [16 rows][g][word]             a lane's 8 columns, as bytes [run][h] or with nibble run + 4h for each
    steps    [group][g][word]               the same, and then the offsets' steps. Signed bytes have 128 added
    scales   [block][kind][g][run]          an h2 of the run's two columns. The second kind is the negated offsets
    factors  [column]                       float32

FP4 and FP8 become FP16 by moving their bits, which leaves them too small by a power of two. The factors make up for it.

A kernel has a loop for each *coding* among its matrices. Sizes of groups and blocks are arguments, so that schemes
which differ only in those, or in their grids, share a loop.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.tuned.fragments import STRIP
from kodkod.kernels.gpu.tuned.ptx import (
    and_or,
    h2_add,
    h2_fma,
    h2_mul,
    h2_spread,
    h2_sub,
    load2_early,
    load4,
    pick_bytes,
    select_bytes,
    word,
)
from kodkod.kernels.gpu.tuned.unpack import biased_pair, centred_pair, field_position, load_planes, run_of
from kodkod.kernels.ops.blocks.schemes import Scheme
from kodkod.kernels.ops.blocks.weights import padded_columns
from kodkod.kernels.reference.blocks import grid_of
from kodkod.system.units import ceil_div, round_up

Coding = tuple[str | int, ...]
"""What a loop is compiled for: values, bits, steps, offsets, high bits and signs, as in `Scheme`."""


class Regions(NamedTuple):
    """The words of a strip at which they start, each a multiple of 16 so that Triton compiles only once."""

    signs: int
    highs: int
    steps: int
    scales: int
    factors: int  # 0 if there are none
    end: int

    @classmethod
    def of(cls, scheme: Scheme, depth: int, factors: bool) -> "Regions":
        kinds, groups, blocks = 1 + scheme.offsets, ceil_div(depth, scheme.group), ceil_div(depth, scheme.block)
        column_bits = (
            depth * scheme.bits,
            depth * scheme.signs,
            depth // scheme.width * scheme.high_bits,
            groups * kinds * scheme.step_bits,
            blocks * kinds * 16 * scheme.scaled,
        )
        *starts, last = itertools.accumulate(round_up(bits * STRIP // 32, 16) for bits in column_bits)
        factors = factors or scheme.values in ("e2m1", "e4m3")
        return cls._make((*starts, last * factors, round_up(last + STRIP * factors, STRIP)))


def coding_of(scheme: Scheme) -> Coding:
    return scheme.values, scheme.bits, scheme.steps, int(scheme.offsets), scheme.high_bits, int(scheme.signs)


def block_codes(scheme: Scheme, depth: int, factors: bool, loops: Sequence[Coding]) -> list[int]:
    """The numbers that follow a matrix's two tensors. The first is odd, and holds what `walk` unpacks from it."""
    group, block = ((size // 16).bit_length() - 1 for size in (scheme.group, scheme.block))
    code = 1 | loops.index(coding_of(scheme)) << 1 | group << 6 | block << 10 | depth // 32 << 14
    return [code, *Regions.of(scheme, depth, factors)]


@functools.cache
def grid_words(scheme: Scheme, device: torch.device) -> Tensor:
    """int32: the bytes of the grid or the table, with 128 added. Matrices share it, so that it stays in the caches."""
    if not (scheme.grid or scheme.table):
        return torch.zeros(16, dtype=torch.int32, device=device)
    return padded_columns((grid_of(scheme, device).view(torch.uint8) ^ 128).flatten().view(torch.int32), 16)


@triton.constexpr_function
def coding_at(loops, index):
    """Triton 3.6 cannot take a tuple that holds strings out of another by indexing."""
    return loops[index]


@triton.constexpr_function
def _step_words(coding):
    return 0 if coding[2] == "none" else 1 if coding[2] in ("uint4", "odd") else 2


@triton.jit
def _load_lane(region, index, g, COUNT: tl.constexpr):
    """A lane's COUNT words in a region of [index][g][word]."""
    pointer = region + (index * 8 + g) * COUNT
    if COUNT == 4:
        words = load4(pointer)
    elif COUNT == 2:
        words = load2_early(pointer)
    elif COUNT == 1:
        words = (tl.load(pointer).to(tl.uint32, bitcast=True),)
    else:
        words = ()
    return words


@triton.jit
def walk(matrix, strip, thread, span, state, visit: tl.constexpr, context, LOOPS: tl.constexpr, WARPS: tl.constexpr):
    """As `grouped.walk`. matrix: its data, its `grid_words` and its `block_codes`."""
    code = matrix[2]
    data, end = matrix[0] + strip.to(tl.int64) * matrix[8], tl.minimum(span[1], code >> 14)
    for index in tl.static_range(len(LOOPS)):
        own = span[0], end if len(LOOPS) == 1 else tl.where((code >> 1) % 32 == index, end, 0)
        state = _walk_as(data, matrix, thread, own, state, visit, context, coding_at(LOOPS, index), WARPS)
    return state


@triton.jit
def _walk_as(
    data, matrix, thread, span, state, visit: tl.constexpr, context, CODING: tl.constexpr, WARPS: tl.constexpr
):
    BITS: tl.constexpr = CODING[1]
    g, own = thread % 32 // 4, thread // 32 * 2 + thread % 4 // 2
    words, group_shift, block_shift = data + (2 * g + thread % 2) * 4, (matrix[2] >> 6) & 15, (matrix[2] >> 10) & 15
    # The high byte for `_two_bytes`. Were the word a constant, the assembler would make it anew for each use.
    top = (thread << 8 | (0x58 if CODING[0] == "grid" else 0x64)).to(tl.uint32)
    grid = load4(matrix[1] + tl.zeros_like(thread)) if CODING[0] == "iq4" else matrix[1]
    for first in range(span[0], span[1], 2 * WARPS):
        half = tl.minimum(first + own, span[1] - 1)
        chunk = 2 * half + thread % 2
        planes = load_planes(words + half * (BITS * 64), BITS, 64)
        if CODING[5]:
            planes += load_planes(words + matrix[3] + half * 64, 1, 64)
        highs = _load_lane(data + matrix[4], chunk, g, CODING[4] * BITS // 2)
        steps = _load_lane(data + matrix[5], chunk >> group_shift, g, _step_words(CODING) * (1 + CODING[3]))
        if CODING[0] == "e2m1":
            scales = steps
        else:
            block = (chunk >> block_shift) * (1 + CODING[3])
            scales = _load_lane(data + matrix[6], block, g, 4)
            if CODING[3]:
                scales += _load_lane(data + matrix[6], block + 1, g, 4)
        scaling = (steps, highs, grid, top), scales
        state = visit(state, planes, scaling, chunk, first + own < span[1], context, CODING)
    return state


@triton.jit
def load_factors(matrix, strip, thread):
    """The float32 factors of a lane's columns, in the order [run][h]."""
    first = matrix[0] + strip.to(tl.int64) * matrix[8] + matrix[7] + thread % 32 // 4
    factors = ()
    for index in tl.static_range(8):
        factors += (tl.load(first + 8 * index, matrix[7] > 0, other=0x3F800000).to(tl.float32, bitcast=True),)
    return factors


@triton.jit
def _two_bytes(four, SECOND: tl.constexpr, top):
    """An h2 whose low bytes are the first or the SECOND two of a word, under the lowest byte of `top`."""
    return pick_bytes(four, top, 0x4342 if SECOND else 0x4140)


@triton.jit
def _times_steps(scales, extras, KIND: tl.constexpr, RUN: tl.constexpr, STEPS: tl.constexpr):
    """The h2 of a run's two multipliers, or with KIND 1 of its offsets."""
    steps, top = extras[0], extras[3]
    if STEPS == "e8m0":  # repacked as the high byte of an FP16
        product = pick_bytes(scales[RUN // 2], word(0), 0x3424 if RUN % 2 else 0x1404)
    elif STEPS == "e4m3":
        product = h2_mul(_two_bytes(scales[RUN // 2], RUN % 2, word(0)) << 7, word(0x78007800))  # times 2^15
    else:
        product = scales[4 * KIND + RUN]
        if STEPS == "int8":
            product = h2_mul(h2_sub(_two_bytes(steps[2 * KIND + RUN // 2], RUN % 2, top), word(0x64806480)), product)
        elif STEPS == "uint4":
            nibbles = and_or(steps[KIND] >> (4 * RUN), 0x000F000F, word(0x64006400))
            product = h2_mul(h2_sub(nibbles, word(0x64006400)), product)
        elif STEPS == "odd":
            nibbles = and_or(steps[KIND] >> (4 * RUN), 0x000F000F, word(0x64006400))
            product = h2_mul(h2_fma(nibbles, word(0x40004000), word(0xE7FFE7FF)), product)  # twice, less 2047
    return product


@triton.jit
def _moved(value, LEFT: tl.constexpr):
    return value << LEFT if LEFT >= 0 else value >> -LEFT


@triton.jit
def _float_pair(run, PAIR: tl.constexpr):
    """E2M1 over 2^14, or E4M3 over 2^8: the exponent's last bit goes to FP16's, and subnormals stay subnormal."""
    BITS: tl.constexpr = len(run)
    OFFSET: tl.constexpr = PAIR * BITS % 16
    POSITION: tl.constexpr = 9 if BITS == 4 else 7
    codes = run[PAIR * BITS // 16]
    size = _moved(codes, POSITION - OFFSET) & word((((1 << (BITS - 1)) - 1) << POSITION) * 0x10001)
    return and_or(_moved(codes, 16 - BITS - OFFSET), 0x80008000, size)


@triton.jit
def _iq4_values(run, table, top):
    """A byte permutation looks up four codes among eight bytes, so each half of the table is tried."""
    pairs = ()
    for index in tl.static_range(4):
        lows, choice = run[index] & 0x77777777, and_or(run[index] >> 1, 0x44444444, word(0x32103210))
        for half in tl.static_range(2):
            first = select_bytes(table[0], table[1], lows >> (16 * half))
            second = select_bytes(table[2], table[3], lows >> (16 * half))
            four = select_bytes(first, second, choice >> (16 * half))
            # Each byte of codes is a step's two rows in one column.
            for h in tl.static_range(2):
                pairs += (h2_sub(_two_bytes(four, h, top), word(0x64806480)),)
    return pairs


@triton.jit
def _grid_fours(run, highs, grid, RUN: tl.constexpr, H: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr):
    """The grid's bytes for the 16 rows of one of a run's columns, in four words."""
    fours = ()
    for entry in tl.static_range(2 * BITS):
        code = (run[entry // 2] >> (entry % 2 * 16 + H * 8)) & 255
        if HIGH_BITS > 0:
            high = highs[RUN // 2] >> (RUN % 2 * 16 + H * 8) if len(highs) == 2 else highs[0] >> (4 * RUN + 16 * H)
            code |= ((high >> (entry * HIGH_BITS)) & ((1 << HIGH_BITS) - 1)) << 8
        if BITS == 1:
            eight = tl.load(grid.to(tl.pointer_type(tl.uint64)) + code)
            fours += (eight.to(tl.uint32), (eight >> 32).to(tl.uint32))
        else:
            fours += (tl.load(grid + code).to(tl.uint32, bitcast=True),)
    return fours


@triton.jit
def _grid_values(run, highs, grid, top, RUN: tl.constexpr, CODING: tl.constexpr):
    fours, pairs = (), ()
    for h in tl.static_range(2):
        fours += (_grid_fours(run, highs, grid, RUN, h, CODING[1], CODING[4]),)
    for pair in tl.static_range(16):
        # FP16 counts in eighths from 128 on, which is `top`, and the bytes stand 16 above that.
        value = h2_sub(_two_bytes(fours[pair % 2][pair // 4], pair // 2 % 2, top), word(0x58805880))
        if CODING[5]:
            value = and_or(run[len(run) - 1] << (15 - pair), 0x80008000, value)
        pairs += (value,)
    return pairs


@triton.jit
def _unsigned_pair(run, PAIR: tl.constexpr, zeros):
    """zeros: an h2 of 1024 plus the zero points of the run's two columns, or nothing."""
    POSITION: tl.constexpr = field_position(PAIR, len(run))
    bias = word(((25 - POSITION) << 10) * 0x10001)
    if len(zeros) > 0:
        bias = h2_spread(h2_add(h2_sub(zeros[0], word(0x64006400)), bias))[PAIR % 2]
    return h2_sub(biased_pair(run, PAIR, 0), bias)


@triton.jit
def _values(run, extras, RUN: tl.constexpr, CODING: tl.constexpr):
    if CODING[0] == "iq4":
        pairs = _iq4_values(run, extras[2], extras[3])
    elif CODING[0] == "grid":
        pairs = _grid_values(run, extras[1], extras[2], extras[3], RUN, CODING)
    else:
        pairs, zeros = (), (_two_bytes(extras[0][RUN // 2], RUN % 2, extras[3]),) if CODING[2] == "zero" else ()
        for pair in tl.static_range(16):
            if CODING[0] == "centred":
                pairs += (centred_pair(run, pair, 0),)
            elif CODING[0] == "unsigned":
                pairs += (_unsigned_pair(run, pair, zeros),)
            else:
                pairs += (_float_pair(run, pair),)
    return pairs


@triton.jit
def decode_run(planes, scaling, RUN: tl.constexpr, CODING: tl.constexpr):
    extras, scales = scaling
    values, pairs = _values(run_of(planes, RUN), extras, RUN, CODING), ()
    multipliers = h2_spread(_times_steps(scales, extras, 0, RUN, tl.constexpr(CODING[2])))
    if CODING[3]:
        offsets = h2_spread(_times_steps(scales, extras, 1, RUN, tl.constexpr(CODING[2])))
        for pair in tl.static_range(16):
            pairs += (h2_fma(values[pair], multipliers[pair % 2], offsets[pair % 2]),)
    else:
        for pair in tl.static_range(16):
            pairs += (h2_mul(values[pair], multipliers[pair % 2]),)
    return pairs
