"""Absorbed attention straight from the pages, split along the context, and the merge of the splits.

Every head reads the same latents, as keys and as values, so a program loads them once for a block of queries. That
block's sums would not fit one warp's registers. So each warp takes 64 of the latent's dimensions in both products, as
one matrix of a batch, and the warps add up their parts of the scores.

A split leaves, for each query, its result and the logarithm (base 2) of its softmax's denominator:

    partial  float16 [rows, heads, splits, stored_rank]
    logs     float32 [rows, heads, splits]

`fusion.runs` says how many splits there are. One with no tokens leaves nothing valid, and the merge knows which.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.primitives import ordered_sum, to_half
from kodkod.kernels.gpu.fusion.runs import count_splits, find_group, split_tokens, tiles_of_split
from kodkod.kernels.gpu.latent.pages import fetch_tokens, unpacked

MERGED = tl.constexpr(64)
"""The dimensions that a program merges, and the splits that it takes at a time."""

_NO_WINDOW = tl.constexpr(1 << 30)


@triton.jit
def _by_warp(x, L: tl.constexpr):
    """[rows, columns] as [warps, rows, each one's columns]."""
    return tl.permute(tl.reshape(x, (x.shape[0], L.warps, x.shape[1] // L.warps)), (1, 0, 2))


@triton.jit
def _added(parts):
    """The sum of the warps' parts [warps, tokens, queries], as [queries, tokens]. After `tl.sum` alone, every warp
    would hold all of it and repeat the softmax. A split makes Triton deal the queries out among them."""
    parts = tl.permute(parts, (0, 2, 1))
    if parts.shape[0] > 1:
        pairs = tl.reshape(parts, (parts.shape[0] // 2, 2, parts.shape[1], parts.shape[2]))
        first, second = tl.split(tl.permute(pairs, (0, 2, 3, 1)))
        parts = first + second
    return tl.sum(parts, 0)


@triton.jit
def _attend_block(buffers, table, group, block, cuts, scale, L: tl.constexpr, SHAPE: tl.constexpr):
    """A block of a group's queries, on one split. Tokens that a row does not see leave its bits as they are."""
    QUERIES: tl.constexpr = SHAPE[0]
    TOKENS: tl.constexpr = SHAPE[1]
    cache, q, partial, logs = buffers
    first_row, length, rows = group
    split, splits, room = cuts
    start, stop = split_tokens(length + rows - 1, _NO_WINDOW, splits, split)
    if start < stop:
        query = block * QUERIES + tl.arange(0, QUERIES)[:, None]
        real, entry = query < rows * L.heads, first_row.to(tl.int64) * L.heads + query
        hidden = split_tokens(length + query // L.heads, _NO_WINDOW, splits, split)[1]
        dim, turning = tl.arange(0, L.rank_block)[None, :], tl.arange(0, L.rotary_block)[None, :]
        own = q + entry * (L.stored_rank + L.stored_rotary)
        absorbed = _by_warp(tl.load(own + dim, real & (dim < L.stored_rank), other=0.0), L)
        rotary = _by_warp(tl.load(own + L.stored_rank + turning, real & (turning < L.stored_rotary), other=0.0), L)
        largest, totals = tl.full((QUERIES, 1), -1e30, tl.float32), tl.zeros((QUERIES, TOKENS), tl.float32)
        sums = tl.zeros(absorbed.shape, tl.float32)
        next_keys, next_latents = fetch_tokens(cache, table, start, TOKENS, L)
        for first in tl.range(start, stop, TOKENS, disable_licm=True):
            keys, latents = _by_warp(next_keys, L), _by_warp(unpacked(next_latents, L), L)
            following = tl.where(first + TOKENS < stop, first + TOKENS, first)
            next_keys, next_latents = fetch_tokens(cache, table, following, TOKENS, L)
            parts = tl.dot(latents, tl.permute(absorbed, (0, 2, 1)), tl.dot(keys, tl.permute(rotary, (0, 2, 1))))
            scores = tl.where(first + tl.arange(0, TOKENS)[None, :] < hidden, _added(parts) * scale, -1e30)
            top = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
            decay, weights = tl.exp2(largest - top), tl.exp2(scores - top)
            largest, totals = top, tl.fma(totals, decay, weights)
            sums = tl.dot(
                tl.broadcast_to(weights.to(tl.float16)[None], (L.warps, QUERIES, TOKENS)), latents, sums * decay[None]
            )
        total = ordered_sum(totals, 1)
        result = to_half(sums * (1.0 / total)[None])
        result = tl.reshape(tl.permute(result, (1, 0, 2)), (QUERIES, L.rank_block))
        tl.store(partial + (entry * room + split) * L.stored_rank + dim, result, real & (dim < L.stored_rank))
        tl.store(logs + entry * room + split, largest + tl.log2(total), real)


@triton.jit(do_not_specialize=["tables", "lengths", "depths", "known", "lone_splits", "batch_splits", "table_stride"])
def attend_latents(
    cache,
    q,
    partial,
    logs,
    tables,
    table_stride,
    lengths,
    depths,
    known,
    lone_splits,
    batch_splits,
    scale,
    L: tl.constexpr,
    SHAPE: tl.constexpr,
):
    """The programs of a group's rows take its work in turn. SHAPE: the queries of a block, and the tokens that it takes
    at a time. Grid: a row's programs, rows."""
    runs, buffers = (lengths, depths, known, lone_splits, batch_splits), (cache, q, partial, logs)
    splits = count_splits(runs, tl.num_programs(1))
    group = find_group(runs, tl.program_id(1), _NO_WINDOW, splits)
    first_row, _, rows = group
    table, blocks = tables + (first_row + rows - 1) * table_stride, tl.cdiv(rows * L.heads, SHAPE[0])
    first = (tl.program_id(1) - first_row) * tl.num_programs(0) + tl.program_id(0)
    for item in tl.range(first, blocks * splits, rows * tl.num_programs(0), disable_licm=True):
        _attend_block(buffers, table, group, item % blocks, (item // blocks, splits, lone_splits), scale, L, SHAPE)


@triton.jit(do_not_specialize=["lengths", "depths", "known", "lone_splits", "batch_splits"])
def merge_latents(partial, logs, out, lengths, depths, known, lone_splits, batch_splits, L: tl.constexpr):
    """out: float16 [rows, heads, stored_rank]. Grid: rows, heads, blocks of dimensions."""
    splits = count_splits((lengths, depths, known, lone_splits, batch_splits), tl.num_programs(0))
    length, entry = tl.load(lengths + tl.program_id(0)), tl.program_id(0).to(tl.int64) * L.heads + tl.program_id(1)
    used = tl.cdiv(length, 32 * tiles_of_split(length, _NO_WINDOW, splits))
    dim = MERGED * tl.program_id(2) + tl.arange(0, MERGED)[None, :]
    largest, total = tl.full((1, 1), -1e30, tl.float32), tl.zeros((1, 1), tl.float32)
    sums = tl.zeros((1, MERGED), tl.float32)
    for first in range(0, used, MERGED):
        split = first + tl.arange(0, MERGED)[:, None]
        log = tl.load(logs + entry * lone_splits + split, split < used, other=-1e30)
        cells = partial + (entry * lone_splits + split) * L.stored_rank + dim
        results = tl.load(cells, (split < used) & (dim < L.stored_rank), other=0.0)
        top = tl.maximum(largest, tl.max(log, 0, keep_dims=True))
        decay, weights = tl.exp2(largest - top), tl.exp2(log - top)
        sums = sums * decay + tl.sum(weights * results, 0, keep_dims=True)
        largest, total = top, total * decay + tl.sum(weights, 0, keep_dims=True)
    tl.store(out + entry * L.stored_rank + dim, to_half(sums / total), dim < L.stored_rank)
