"""The third launch: the kept token with the highest score plus Gumbel noise wins.

Tokens before the bracket are surely kept, and each program enters the best of its own. Those in the bracket are listed.
The row's last program bisects that list for the exact cuts, and enters the best that they keep. Tokens that tie with a
cut are kept.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kodkod.kernels.gpu.fusion.primitives import is_last
from kodkod.kernels.gpu.sampling.cut import has_cut
from kodkod.kernels.gpu.sampling.table import (
    LAST_TEMPERATURE,
    LIVE,
    MIN_P,
    MULTIPLIER,
    NOISE,
    SALT,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    integer,
    real,
)
from kodkod.kernels.gpu.sampling.workspace import (
    COUNT_BEFORE,
    FAR,
    LISTED,
    MASS_BEFORE,
    MOST_TILES,
    NEAR,
    RULED_OUT,
    STATE_WORDS,
    TILE,
    TOTAL_MASS,
    WINNER,
    best_score,
    gap_of,
    mass_of,
    nucleus_mass,
    of_tiles,
    own_row,
    own_scores,
    own_tokens,
)

_CHUNK = tl.constexpr(1024)  # of the list. The first stays in registers, and is seldom full
_TOKEN_BITS = tl.constexpr(20)
_LAST_TOKEN = tl.constexpr(2**20 - 1)
_GOLDEN = tl.constexpr(0x9E3779B1 - 2**32)
_BELOW_ONE = tl.constexpr((1 - 2**-20) / 2**31)


@triton.jit
def _gumbel(token, table):
    """The noise of `engine/sampling/noise.py`."""
    word = token + 1
    for _ in tl.static_range(3):
        word *= _GOLDEN
        word ^= (word >> 15) & 0x1FFFF
    mixed = (word ^ integer(table, SALT)) * integer(table, MULTIPLIER)
    uniform = libdevice.mul_rn(tl.abs(mixed.to(tl.float32)) + 0.5, _BELOW_ONE)
    return -libdevice.log(-libdevice.log1p(-uniform))


@triton.jit
def _tempered(gap, table):
    """The score after the first temperature, and whether min-p keeps it."""
    score = tl.div_rn(-gap.to(tl.float32, bitcast=True), real(table, TEMPERATURE))
    return score, (gap < RULED_OUT) & (score >= libdevice.log(real(table, MIN_P)))


@triton.jit
def _best_entry(token, gap, kept, table):
    """An int64 that rises with a kept token's noisy score, and then falls with its id. It is 0 if none is kept."""
    score, likely = _tempered(gap, table)
    noisy = tl.div_rn(score, real(table, LAST_TEMPERATURE)) + _gumbel(token, table)
    bits = tl.where(real(table, NOISE) != 0, noisy, 0.0).to(tl.int32, bitcast=True)
    rank = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) + 2**31
    return tl.max(tl.where(kept & likely, (rank << _TOKEN_BITS) | (_LAST_TOKEN - token), 0), 0)


@triton.jit
def _chunk(work, start, length, best):
    """Listed tokens and their gaps. Those past the end are ruled out."""
    index = start + tl.arange(0, _CHUNK)
    listed = own_row(work.listed, tl.num_programs(0) * TILE)
    token = tl.load(listed + index, index < length, other=0, cache_modifier=".cg")
    return token, gap_of(tl.load(own_scores(work) + token, index < length, other=-float("inf")), best)


@triton.jit
def _weights(gap, temperature, BY_MASS: tl.constexpr):
    if BY_MASS:
        return mass_of(gap, temperature)
    else:
        return (gap < RULED_OUT).to(tl.int32)


@triton.jit
def _join(weight, below, above, other_weight, other_below, other_above):
    return weight + other_weight, tl.maximum(below, other_below), tl.minimum(above, other_above)


@triton.jit
def _sides(gap, weight, middle):
    within = gap <= middle
    return tl.where(within, weight, 0), tl.where(within, gap, -1), tl.where(within, RULED_OUT, gap)


@triton.jit
def _tally(work, gaps, weights, length, best, temperature, middle, BY_MASS: tl.constexpr):
    """The weight of the listed gaps up to `middle`, and the nearest gap on each side. `gaps` is the first chunk."""
    weight, below, above = _sides(gaps, weights, middle)
    for start in range(_CHUNK, length, _CHUNK):
        gap = _chunk(work, start, length, best)[1]
        more = _sides(gap, _weights(gap, temperature, BY_MASS), middle)
        weight, below, above = _join(weight, below, above, more[0], more[1], more[2])
    return tl.reduce((weight, below, above), 0, _join)


@triton.jit
def _bisect(work, gaps, length, best, temperature, low, high, wanted, BY_MASS: tl.constexpr):
    """The least gap from `low` up to which the list weighs what is `wanted`, or else `high`. Each end moves to a gap
    that occurs, so a short list takes few rounds."""
    weights = _weights(gaps, temperature, BY_MASS)
    while low < high:
        middle = low + (high - low) // 2
        weight, below, above = _tally(work, gaps, weights, length, best, temperature, middle, BY_MASS)
        enough = weight >= tl.maximum(wanted, 1)
        low, high = tl.where(enough, low, above), tl.where(enough, below, high)
    return high


@triton.jit
def _best_listed(table, work, state, length, best, near, far):
    top_k, top_p, temperature = integer(table, TOP_K), real(table, TOP_P), real(table, TEMPERATURE)
    gaps = _chunk(work, 0, length, best)[1]
    if top_k > 0:
        far = _bisect(work, gaps, length, best, temperature, near, far, top_k - tl.load(state + COUNT_BEFORE), False)
    if top_p < 1:
        before, total = tl.load(state + MASS_BEFORE), tl.load(state + TOTAL_MASS)
        if top_k > 0:
            total = before + _tally(work, gaps, mass_of(gaps, temperature), length, best, temperature, far, True)[0]
        far = _bisect(work, gaps, length, best, temperature, near, far, nucleus_mass(total, top_p) - before, True)
    entry = tl.zeros((), tl.int64)
    for start in range(0, length, _CHUNK):
        token, gap = _chunk(work, start, length, best)
        entry = tl.maximum(entry, _best_entry(token, gap, gap <= far, table))
    return entry


@triton.jit
def _enter_tile(table, work, state, best, near, far):
    nearest, token = gap_of(of_tiles(work.tile_best, tl.program_id(0), 0.0), best), own_tokens()
    if (nearest < near) & _tempered(nearest, table)[1]:
        gap = gap_of(tl.load(own_scores(work) + token), best)
        tl.atomic_max(state + WINNER, _best_entry(token, gap, gap < near, table), sem="relaxed", scope="gpu")
    if nearest <= far:
        gap = gap_of(tl.load(own_scores(work) + token), best)
        listed = ((gap >= near) & (gap <= far)).to(tl.int32)
        start = tl.atomic_add(state + LISTED, tl.sum(listed, 0).to(tl.int64), sem="relaxed", scope="gpu")
        tl.store(own_row(work.listed, tl.num_programs(0) * TILE) + start + tl.cumsum(listed, 0) - 1, token, listed != 0)


@triton.jit
def draw_tokens(table, work, tokens, sums):
    """tokens: int32 [rows], and 0 for a row that has none to draw. sums: float32 [rows], of the logits.
    Grid: tiles, rows."""
    if integer(table, LIVE) != 0:
        state, best = own_row(work.state, STATE_WORDS), best_score(work)
        near = tl.load(state + NEAR, has_cut(table), other=RULED_OUT).to(tl.int32)
        far = tl.load(state + FAR, has_cut(table), other=-1).to(tl.int32)
        _enter_tile(table, work, state, best, near, far)
        if is_last(own_row(work.tickets, 1), tl.num_programs(0)):
            entry = tl.load(state + WINNER, cache_modifier=".cg")
            length = tl.load(state + LISTED, cache_modifier=".cg").to(tl.int32)
            if length > 0:
                entry = tl.maximum(entry, _best_listed(table, work, state, length, best, near, far))
            tl.store(own_row(tokens, 1), tl.where(entry > 0, _LAST_TOKEN - (entry & _LAST_TOKEN), 0))
            tl.store(own_row(sums, 1), tl.sum(of_tiles(work.tile_sums, tl.arange(0, MOST_TILES), 0.0), 0))
            tl.debug_barrier()  # every warp has read the state
            tl.store(state + WINNER, 0)
            tl.store(state + LISTED, 0)
            tl.store(own_row(work.tickets, 1), 0)
