"""The first launch: from logits to scores. Each operation rounds as torch's does, so the scores have the same bits."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kodkod.kernels.gpu.sampling.table import (
    BIAS,
    BIASES,
    COUNTS,
    FREQUENCY,
    GUESS,
    GUESSES,
    LIVE,
    MASK,
    MOST_BIASES,
    NEWEST,
    PRESENCE,
    REPETITION,
    integer,
    real,
)
from kodkod.kernels.gpu.sampling.workspace import MOST_TILES, TILE, own_row, own_scores, own_tokens

_BIASES = tl.constexpr(MOST_BIASES)


@triton.jit
def _biased(score, logits, table, scores):
    """The few biased tokens reach their threads through the tile's place in `scores`."""
    entries, count, index = table + integer(table, BIAS), integer(table, BIASES), tl.arange(0, _BIASES)
    token = tl.load(entries + index, index < count, other=-TILE)
    here = token // TILE == tl.program_id(0)
    bias = tl.load(entries + count + index, here).to(tl.float32, bitcast=True)
    tl.store(scores + own_tokens(), score)
    tl.debug_barrier()
    tl.store(scores + token, tl.load(logits + token, here) + bias, here)
    tl.debug_barrier()
    score = tl.load(scores + own_tokens())
    tl.debug_barrier()
    return score


@triton.jit
def _penalized(score, counts, table, token, inside):
    """A count is twice the token's uses in the completion, plus one if the prompt has it."""
    newest = token == integer(table, NEWEST)
    count = tl.load(counts + token, inside, other=0) + tl.where(newest, 2, 0)
    tl.debug_barrier()
    tl.store(counts + token, count, newest & inside)
    guesses = table + integer(table, GUESS)
    for at in range(integer(table, GUESSES)):
        count += tl.where(token == tl.load(guesses + at), 2, 0)
    repetition = real(table, REPETITION)
    repeated = tl.where(score < 0, libdevice.mul_rn(score, repetition), tl.div_rn(score, repetition))
    score = tl.where(count > 0, repeated, score)
    score -= libdevice.mul_rn((count >> 1).to(tl.float32), real(table, FREQUENCY))
    return tl.where(count > 1, score - real(table, PRESENCE), score)


@triton.jit(do_not_specialize=["logits", "known", "logit_stride", "count_stride"])
def adjust_scores(logits, counts, table, work, known, logit_stride, count_stride):
    """logits: float32 [rows, known]. counts: int32 [any rows, known]. Grid: tiles, rows."""
    if integer(table, LIVE) != 0:
        token, logits, scores = own_tokens(), own_row(logits, logit_stride), own_scores(work)
        allowed = token < known
        score = tl.load(logits + token, allowed, other=0.0)
        tl.store(own_row(work.tile_sums, MOST_TILES) + tl.program_id(0), tl.sum(score, 0))
        if integer(table, BIASES) > 0:
            score = _biased(score, logits, table, scores)
        if integer(table, COUNTS) >= 0:
            score = _penalized(
                score, counts + integer(table, COUNTS).to(tl.int64) * count_stride, table, token, allowed
            )
        if integer(table, MASK) > 0:
            words = tl.load(table + integer(table, MASK) + (token >> 5), allowed, other=0)
            allowed = (words >> (token & 31)) & 1 != 0
        score = tl.where(allowed, score, -float("inf"))
        tl.store(scores + token, score)
        tl.store(own_row(work.tile_best, MOST_TILES) + tl.program_id(0), tl.max(score, 0))
