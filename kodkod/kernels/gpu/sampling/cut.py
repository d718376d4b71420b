"""The second launch: a histogram of a row's gaps gives a narrow bracket that holds its cuts by top-k and top-p.

There are 128 bins to each doubling of the gap from 2^-8 to 2^8, and the outer bins take the rest. Top-p divides what
top-k leaves, which is known only to within top-k's bin. So with both, the bracket runs from the earliest bin that
top-p could cut in to that of top-k.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.primitives import is_last
from kodkod.kernels.gpu.sampling.table import LIVE, TEMPERATURE, TOP_K, TOP_P, integer, real
from kodkod.kernels.gpu.sampling.workspace import (
    BINS,
    COUNT_BEFORE,
    FAR,
    MASS_BEFORE,
    NEAR,
    RULED_OUT,
    STATE_WORDS,
    TILE,
    TOTAL_MASS,
    best_score,
    gap_of,
    mass_of,
    nucleus_mass,
    of_tiles,
    own_row,
    own_scores,
    own_tokens,
)

_BIN_BITS = tl.constexpr(16)  # of a gap, below those that choose its bin
_FIRST_BIN = tl.constexpr((127 - 8) << 7)  # the upper bits of 2^-8
_RANKED_TILES = tl.constexpr(128)


@triton.jit
def has_cut(table):
    return (integer(table, TOP_K) > 0) | (real(table, TOP_P) < 1)


@triton.jit
def _reach(table, work, best):
    """A gap that the cuts cannot lie beyond. Most tokens do, and so need no atomics."""
    if integer(table, TOP_K) > 0:
        # If k tiles each have a token this good, so has the row.
        tile = tl.arange(0, _RANKED_TILES)
        own = of_tiles(work.tile_best, tile[:, None], -float("inf"))
        as_good = tl.sum((of_tiles(work.tile_best, tile[None, :], -float("inf")) >= own).to(tl.int32), 1, True)
        reach = tl.min(tl.where(as_good >= integer(table, TOP_K), gap_of(own, best), RULED_OUT))
    else:
        # All the tokens beyond it have at most half the mass that top-p drops.
        rarest = (1.0 - real(table, TOP_P)) / (2 * TILE * tl.num_programs(0))
        reach = gap_of(tl.log(rarest) * real(table, TEMPERATURE), 0.0)
    return tl.minimum(reach, RULED_OUT - 1)


@triton.jit
def _set_bracket(table, state, counts, masses, reach):
    """Reads the finished histograms, and clears them."""
    top_k, top_p, index = integer(table, TOP_K), real(table, TOP_P), tl.arange(0, BINS)
    count = tl.load(counts + index, cache_modifier=".cg")
    mass = tl.load(masses + index, cache_modifier=".cg")
    total = tl.sum(mass, 0)
    far, least = BINS - 1, total
    if top_k > 0:
        far = tl.sum((tl.cumsum(count, 0) < tl.minimum(top_k, tl.sum(count, 0))).to(tl.int32), 0)
        least = tl.sum(tl.where(index < far, mass, 0), 0)
    near = far
    if top_p < 1:
        near = tl.minimum(tl.sum((tl.cumsum(mass, 0) < nucleus_mass(least, top_p)).to(tl.int32), 0), far)
    far = tl.where(top_k > 0, far, near)
    end = tl.where(far == BINS - 1, RULED_OUT, (_FIRST_BIN + far + 1) << _BIN_BITS)
    tl.store(state + NEAR, tl.where(near == 0, 0, (_FIRST_BIN + near) << _BIN_BITS))
    tl.store(state + FAR, tl.minimum(end - 1, reach))
    tl.store(state + COUNT_BEFORE, tl.sum(tl.where(index < near, count, 0), 0))
    tl.store(state + MASS_BEFORE, tl.sum(tl.where(index < near, mass, 0), 0))
    tl.store(state + TOTAL_MASS, total)
    tl.debug_barrier()  # every warp has read the histograms
    tl.store(counts + index, 0)
    tl.store(masses + index, 0)


@triton.jit
def bracket_cuts(table, work):
    """Grid: tiles, rows."""
    if (integer(table, LIVE) != 0) & has_cut(table):
        counts, masses, best = own_row(work.bin_counts, BINS), own_row(work.bin_masses, BINS), best_score(work)
        reach, gap = _reach(table, work, best), gap_of(tl.load(own_scores(work) + own_tokens()), best)
        index = tl.minimum(tl.maximum((gap >> _BIN_BITS) - _FIRST_BIN, 0), BINS - 1)
        if integer(table, TOP_K) > 0:
            tl.atomic_add(counts + index, 1, gap <= reach, sem="relaxed", scope="gpu")
        if real(table, TOP_P) < 1:
            mass = mass_of(gap, real(table, TEMPERATURE))
            tl.atomic_add(masses + index, mass, gap <= reach, sem="relaxed", scope="gpu")
            if integer(table, TOP_K) == 0:
                beyond = tl.sum(tl.where(gap <= reach, 0, mass), 0)
                tl.atomic_add(masses + BINS - 1, beyond, sem="relaxed", scope="gpu")
        if is_last(own_row(work.tickets, 1), tl.num_programs(0)):
            tl.store(own_row(work.tickets, 1), 0)
            _set_bracket(table, own_row(work.state, STATE_WORDS), counts, masses, reach)
