"""Runs: 16 pairs of B-bit codes in B words, as grouped weights and the cache both store them.

The words' low halves, joined, are a little-endian string of the pairs' first codes; the high halves hold the second
codes. So one mask isolates a pair, and OR-ing an exponent over it makes two FP16 numbers with no conversion.

A lane has four runs at a time. Word b of all four lies together, a *plane*, and is one 128-bit load.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.tuned.ptx import and_or, h2_sub, load4_early, word


@triton.jit
def load_planes(pointer, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    planes = ()
    for plane in tl.static_range(COUNT):
        planes += (load4_early(pointer + plane * STRIDE),)
    return planes


@triton.jit
def run_of(planes, RUN: tl.constexpr):
    run = ()
    for plane in tl.static_range(len(planes)):
        run += (planes[plane][RUN],)
    return run


@triton.constexpr_function
def field_position(pair, bits):
    """Where in FP16's 10-bit mantissa a code is put. Most lie inside it already, and the rest share a few shifts."""
    offset = pair * bits % 16
    if offset + bits > 16:
        return 0
    if offset + bits <= 10:
        return offset
    return offset - (8 if 8 % bits == 0 else min(offset, 6))


@triton.jit
def biased_pair(run, PAIR: tl.constexpr, EXPONENT: tl.constexpr):
    """An h2 of (2^(10 - field_position) + code) * 2^EXPONENT."""
    BITS: tl.constexpr = len(run)
    WORD: tl.constexpr = PAIR * BITS // 16
    OFFSET: tl.constexpr = PAIR * BITS % 16
    POSITION: tl.constexpr = field_position(PAIR, BITS)
    ONES: tl.constexpr = (1 << BITS) - 1
    exponent = word(((25 + EXPONENT - POSITION) << 10) * 0x10001)
    if OFFSET + BITS > 16:
        LOW_ONES: tl.constexpr = (1 << (16 - OFFSET)) - 1
        low = and_or(run[WORD] >> OFFSET, LOW_ONES * 0x10001, exponent)
        pair = and_or(run[WORD + 1] << (16 - OFFSET), (ONES - LOW_ONES) * 0x10001, low)
    else:
        pair = and_or(run[WORD] >> (OFFSET - POSITION), (ONES << POSITION) * 0x10001, exponent)
    return pair


@triton.jit
def centred_pair(run, PAIR: tl.constexpr, EXPONENT: tl.constexpr):
    """An h2 of (code - 2^(B - 1)) * 2^EXPONENT, exactly."""
    POSITION: tl.constexpr = field_position(PAIR, len(run))
    MIDDLE: tl.constexpr = ((25 + EXPONENT - POSITION) << 10) + (1 << (len(run) - 1 + POSITION))
    return h2_sub(biased_pair(run, PAIR, EXPONENT), word(MIDDLE * 0x10001))
