"""The loops of `grouped` and `trellis` with FP16 sums, which are flushed to FP32 after each trip.

Their inputs come from `scaled_rows`, so that no sum can overflow. Turing is not offered them.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.tuned import fragments, grouped, trellis


@triton.jit
def _mma_fp16_sums(a, b, c):
    """As `ptx.mma_f16`, with c as two h2: row g, then row g + 8."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {$0, $1}, {$2, $3, $4, $5}, {$6, $7}, {$8, $9};",
        "=r,=r,r,r,r,r,r,r,r,r",
        [a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1]],
        (tl.uint32, tl.uint32),
        False,
        1,
    )


@triton.jit
def _accumulate(run, activations, sums, weight):
    """Adds a decoded run's products, times `weight`, to its sums for every tile."""
    result = ()
    for tile in tl.static_range(len(sums)):
        c, totals = (tl.zeros_like(run[0]), tl.zeros_like(run[0])), ()
        for step in tl.static_range(4):
            a = (run[4 * step], run[4 * step + 1], run[4 * step + 2], run[4 * step + 3])
            c = _mma_fp16_sums(a, (activations[tile][2 * step], activations[tile][2 * step + 1]), c)
        for entry in tl.static_range(4):
            part = (c[entry // 2] >> (entry % 2 * 16)).to(tl.uint16).to(tl.float16, bitcast=True)
            totals += (sums[tile][entry] + part.to(tl.float32) * weight,)
        result += (totals,)
    return result


@triton.jit
def _load_inputs(x, offset):
    activations = ()
    for tile in tl.static_range(len(x)):
        activations += (fragments.load_words(x[tile] + offset, 8, tile == 0),)
    return activations


@triton.jit
def _add_grouped_trip(sums, planes, scaling, chunk, real, x, CODING: tl.constexpr):
    scales, result = (), ()
    for index in tl.static_range(len(scaling[1])):
        scales += (tl.where(real, scaling[1][index], 0),)
    activations = _load_inputs(x, chunk * 8)
    for run in tl.static_range(4):
        pairs = grouped.decode_run(planes, (scaling[0], scales), run, CODING)
        result += (_accumulate(pairs, activations, sums[run], 1.0),)
    return result


@triton.jit
def _add_trellis(sums, words, x, thread, span, CODEBOOK: tl.constexpr, WARPS: tl.constexpr):
    """Adds a span of trips. Warps past its end repeat the last one, with a weight of zero."""
    places = trellis.trip_places(words, thread % 32, CODEBOOK[0])
    for first in range(span[0], span[1], WARPS):
        trip, weight = tl.minimum(first + thread // 32, span[1] - 1), (first + thread // 32 < span[1]).to(tl.float32)
        planes = trellis.load_trip(places, trip.to(tl.int64) * (64 * CODEBOOK[0]), CODEBOOK[0])
        activations, result = _load_inputs(x, trip * 32 + thread % 4 * 8), ()
        for run in tl.static_range(4):
            pairs = trellis.decode_run(planes, run, CODEBOOK, trellis.PAIRS)
            result += (_accumulate(pairs, activations, sums[run], weight),)
        sums = result
    return sums


@triton.jit
def strip_sums(
    matrix,
    strip,
    thread,
    span,
    x,
    depth,
    LOOPS: tl.constexpr,
    CODEBOOKS: tl.constexpr,
    WARPS: tl.constexpr,
):
    """Each warp's share of a span of a strip's rows, times the rows that `x` points to: one for each tile and lane.
    matrix: as in `grouped`, or EXL3's words and `rate_code`. `thread` counts within the WARPS that share the strip."""
    sums = fragments.zero_sums(thread, len(x), tl.float32)
    if CODEBOOKS is None:
        halves = span[0] // 32, span[1] // 32
        sums = grouped.walk(matrix, strip, thread, halves, sums, _add_grouped_trip, x, LOOPS, WARPS)
        sums = grouped.with_factors(sums, grouped.load_factors(matrix, strip, thread, LOOPS))
    else:
        words = matrix[0] + strip.to(tl.int64) * (depth * (matrix[1] // 2))
        for index in tl.static_range(len(CODEBOOKS)):
            trips = span[0] // 64, tl.where(matrix[1] // 2 == CODEBOOKS[index][0], span[1], span[0]) // 64
            sums = _add_trellis(sums, words, x, thread, trips, tl.constexpr(CODEBOOKS[index]), WARPS)
    return sums
