"""Attention to each row's chosen blocks. A program has up to HEADS queries of one row and KV head, and gathers 32
tokens at a time: for a decode from the cache, and for a prefill from an FP16 copy, whose rows are read whole."""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.primitives import hadamard, to_half
from kodkod.kernels.gpu.portable.decode import load_terms
from kodkod.kernels.gpu.portable.kv_cache import KEY, VALUE, read_tokens, tile_index

HEADS = 16
_HEADS = tl.constexpr(HEADS)


@triton.jit
def _count_chosen(position, kept, BLOCK: tl.constexpr):
    return tl.minimum((position + 1) // BLOCK, kept) * BLOCK + (position + 1) % BLOCK


@triton.jit
def _chosen_tokens(chosen, places, total, BLOCK: tl.constexpr):
    """Places past the last repeat it."""
    places = tl.minimum(places, total - 1)
    return tl.load(chosen + places // BLOCK) * BLOCK + places % BLOCK


@triton.jit
def _empty(queries):
    largest = tl.full((_HEADS, 1), -1e30, tl.float32)
    return largest, tl.zeros((_HEADS, 32), tl.float32), tl.zeros_like(queries).to(tl.float32)


@triton.jit
def _added(largest, totals, sums, scores, seen, values):
    """One step of an online softmax. The scores are in base 2."""
    scores = tl.where(seen, scores, -1e30)
    top = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
    decay, weights = tl.exp2(largest - top), tl.exp2(scores - top)
    return top, tl.fma(totals, decay, weights), tl.dot(weights.to(tl.float16), values, sums * decay)


@triton.jit
def _own_queries(L: tl.constexpr):
    """The KV head of a program, its queries among all [HEADS, 1], and which of them exist."""
    GROUPS: tl.constexpr = (L.queries + _HEADS - 1) // _HEADS
    kv_head, query = tl.program_id(1) // GROUPS, tl.program_id(1) % GROUPS * _HEADS + tl.arange(0, _HEADS)[:, None]
    return kv_head, kv_head * L.queries + query, query < L.queries


@triton.jit(do_not_specialize=["chosen", "positions", "tables", "table_stride", "kept", "span"])
def decode_chosen(
    cache,
    q,
    partial,
    stats,
    chosen,
    positions,
    tables,
    table_stride,
    kept,
    span,
    scale,
    key_means,
    L: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Leaves `partial` and `stats` as `portable.decode` does. Grid: rows, groups of queries, splits of `span`."""
    row, start = tl.program_id(0), tl.program_id(2) * span
    total = _count_chosen(tl.load(positions + row), kept, BLOCK)
    if start < total:
        kv_head, head, real = _own_queries(L)
        head += row * (L.kv_heads * L.queries)
        dim, across = tl.arange(0, L.dim_block)[None, :], tl.arange(0, 32)[None, :]
        queries = tl.load(q + head * (32 * L.groups) + dim, real & (dim < 32 * L.groups), other=0.0)
        if L.bits[KEY] < 16:
            coefficients, waves = load_terms(key_means[0], head, real, kv_head, L)
        largest, totals, sums = _empty(queries)
        chosen += row * (kept + 1)
        for first in range(start, tl.minimum(start + span, total), 32):
            token = _chosen_tokens(chosen, first + tl.arange(0, 32)[:, None], total, BLOCK)
            page = tl.load(tables + row * table_stride + token // (32 * L.page_tiles))
            kv_tile = cache + tile_index(page, token // 32, kv_head, L) * L.size
            scores = tl.dot(queries, tl.trans(read_tokens(kv_tile, token % 32, dim, KEY, L)))
            if L.bits[KEY] < 16:
                same = _chosen_tokens(chosen, first + across, total, BLOCK)
                scores = tl.dot(
                    coefficients, tl.load(waves + 2 * (same // 32 * (32 * L.wave_rows) + same % 32 - across)), scores
                )
            values = read_tokens(kv_tile, token % 32, dim, VALUE, L)
            largest, totals, sums = _added(largest, totals, sums, scores * scale, first + across < total, values)
        entry = head * tl.num_programs(2) + tl.program_id(2)
        tl.store(partial + entry * (32 * L.groups) + dim, sums, real & (dim < 32 * L.groups))
        tl.store(stats + 2 * entry, largest, real)
        tl.store(stats + 2 * entry + 1, tl.sum(totals, 1, keep_dims=True), real)


@triton.jit(do_not_specialize=["positions", "kept", "span", "splits"])
def merge_chosen(
    out, partial, stats, positions, kept, span, splits, L: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr
):
    """out: float16 [rows, heads, head_dim]. Grid: rows, heads, groups of 32 dimensions."""
    head, split = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, SPLITS)[:, None]
    used = split * span < _count_chosen(tl.load(positions + tl.program_id(0)), kept, BLOCK)
    entry, dim = head * splits + split, 32 * tl.program_id(2) + tl.arange(0, 32)[None, :]
    largest = tl.load(stats + 2 * entry, used, other=-1e30)
    weights = tl.exp2(largest - tl.max(largest, 0, keep_dims=True))
    total = tl.sum(weights * tl.load(stats + 2 * entry + 1, used, other=0.0), 0, keep_dims=True)
    merged = (
        tl.sum(weights * tl.load(partial + entry * (32 * L.groups) + dim, used, other=0.0), 0, keep_dims=True) / total
    )
    if L.bits[VALUE] < 16:
        merged = hadamard(merged, 32)
    tl.store(out + head * L.head_dim + dim, to_half(merged), dim < L.head_dim)


@triton.jit(do_not_specialize=["chosen", "positions", "kept", "kv_heads"])
def prefill_chosen(
    out, q, keys, values, chosen, positions, kept, kv_heads, scale, L: tl.constexpr, BLOCK: tl.constexpr
):
    """keys and values: [tokens, kv_heads, 32 * groups], which may be only some of the layer's heads. `out` has just
    their queries, and q starts at the first of those. Grid: rows, groups of queries."""
    WIDTH: tl.constexpr = 32 * L.groups
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, L.dim_block)[None, :]
    kv_head, head, real = _own_queries(L)
    total, inside = _count_chosen(tl.load(positions + row), kept, BLOCK), dim < WIDTH
    queries = tl.load(q + (row * (L.kv_heads * L.queries) + head) * WIDTH + dim, real & inside, other=0.0)
    largest, totals, sums = _empty(queries)
    for first in range(0, total, 32):
        token = _chosen_tokens(chosen + row * (kept + 1), first + tl.arange(0, 32)[:, None], total, BLOCK)
        own, seen = (token.to(tl.int64) * kv_heads + kv_head) * WIDTH + dim, first + tl.arange(0, 32)[None, :] < total
        scores = tl.dot(queries, tl.trans(tl.load(keys + own, inside, other=0.0))) * scale
        largest, totals, sums = _added(largest, totals, sums, scores, seen, tl.load(values + own, inside, other=0.0))
    merged = sums / tl.sum(totals, 1, keep_dims=True)
    tl.store(out + (row * kv_heads * L.queries + head) * WIDTH + dim, to_half(merged), real & inside)
