"""Decode attention straight from the KV tiles, split along the context, and the merge of the splits.

A split leaves, for each head, its largest score (base 2), its sum of weights, and its weighted sum of values:

    stats    float32 [sequences, heads, splits, 2]
    partial  float32 [sequences, heads, splits, 32 * groups]

A split with no tokens writes nothing, and the merge knows which those are.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.operands import emit, release_product
from kodkod.kernels.gpu.fusion.primitives import hadamard
from kodkod.kernels.gpu.portable.kv_cache import KEY, VALUE, read_kv_tile, tile_index

MAX_KV_SPLITS = 64


@triton.jit
def divide_context(length, window, splits):
    """The first visible token, and the KV tiles: the first, the end, and how many a split takes."""
    visible = tl.maximum(length - window, 0)
    first, end = visible // 32, (length + 31) // 32
    return visible, first, end, (end - first + splits - 1) // splits


@triton.jit
def capped(scores, L: tl.constexpr):
    if L.softcap > 0:
        scores = L.softcap - 2 * L.softcap / (1.0 + tl.exp(tl.minimum(scores * (2 / L.softcap), 80.0)))
    return scores


@triton.jit
def sink_score(sinks, entry):
    """A query's sink in base 2. Another program of the launch may have stored it."""
    return tl.maximum(tl.load(sinks.shifted + entry, cache_modifier=".cg") * 1.4426950408889634, -1e30)


@triton.jit
def _load_terms(key_means, head, real, kv_head, L: tl.constexpr):
    """The coefficients [heads, 2 * term_block], and their waves in the first KV tile [2 * term_block, 32]."""
    across, down = tl.arange(0, 2 * L.term_block)[None, :], tl.arange(0, 2 * L.term_block)[:, None]
    entries = key_means.coefficients + head * (2 * L.terms) + across
    row = tl.load(key_means.terms + kv_head * L.terms + down // 2, down < 2 * L.terms, other=0)
    waves = key_means.waves + 2 * (32 * row + tl.arange(0, 32)[None, :]) + down % 2
    return tl.load(entries, real & (across < 2 * L.terms), other=0.0), waves


@triton.jit(do_not_specialize=["tables", "lengths", "table_stride", "window"])
def portable_decode(
    cache,
    q,
    tables,
    lengths,
    partial,
    stats,
    table_stride,
    window,
    scale,
    key_means,
    L: tl.constexpr,
    HEADS: tl.constexpr,
):
    """Grid: KV heads times blocks of HEADS queries, splits, sequences."""
    kv_head, split, sequence = tl.program_id(0) % L.kv_heads, tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + sequence)
    visible, first, end, share = divide_context(length, window, tl.num_programs(1))
    first += split * share
    if first < end:
        query = tl.program_id(0) // L.kv_heads * HEADS + tl.arange(0, HEADS)[:, None]
        head = (sequence * L.kv_heads + kv_head) * L.queries + query
        dim = tl.arange(0, L.dim_block)[None, :]
        real = (query < L.queries) & (dim < 32 * L.groups)
        queries = tl.load(q + head * (32 * L.groups) + dim, real, other=0.0)
        if L.bits[KEY] < 16:
            coefficients, waves = _load_terms(key_means[0], head, query < L.queries, kv_head, L)
        largest = tl.full((HEADS, 1), -1e30, tl.float32)
        total = tl.zeros((HEADS, 1), tl.float32)
        sums = tl.zeros_like(queries).to(tl.float32)
        for index in range(first, tl.minimum(first + share, end)):
            page = tl.load(tables + sequence * table_stride + index // L.page_tiles)
            kv_tile = cache + tile_index(page, index, kv_head, L) * L.size
            token = 32 * index + tl.arange(0, 32)[None, :]
            scores = tl.dot(queries, tl.trans(read_kv_tile(kv_tile, KEY, L)))
            if L.bits[KEY] < 16:
                scores = tl.dot(coefficients, tl.load(waves + index * (2 * 32 * L.wave_rows)), scores)
            scores = tl.where((token >= visible) & (token < length), capped(scores * scale, L), -1e30)
            new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
            decay, weights = tl.exp2(largest - new_largest), tl.exp2(scores - new_largest)
            total = total * decay + tl.sum(weights, 1, keep_dims=True)
            sums = tl.dot(weights.to(tl.float16), read_kv_tile(kv_tile, VALUE, L), sums * decay)
            largest = new_largest
        entry = head * tl.num_programs(1) + split
        tl.store(partial + entry * (32 * L.groups) + dim, sums, real)
        tl.store(stats + 2 * entry, largest, query < L.queries)
        tl.store(stats + 2 * entry + 1, total, query < L.queries)


@triton.constexpr_function
def _merged_groups(heads, head_dim, groups):
    """The most stored groups that 128 outputs come from, rounded up to a power of two."""
    stored = [n // head_dim * groups + n % head_dim // 32 for n in range(heads * head_dim)]
    most = max(stored[n : n + 128][-1] - stored[n] + 1 for n in range(0, len(stored), 128))
    return max(4, 1 << (most - 1).bit_length())


@triton.jit
def _stored(n, L: tl.constexpr):
    """Where output n lies among the padded heads."""
    return n // L.head_dim * (32 * L.groups) + n % L.head_dim


@triton.jit(do_not_specialize=["lengths", "window", "splits"])
def merge_splits(partial, stats, lengths, sinks, input_buffers, window, splits, L: tl.constexpr, SPLITS: tl.constexpr):
    """Emits the heads side by side, as the next product's inputs. Grid: sequences, 128 outputs."""
    HEADS: tl.constexpr = L.kv_heads * L.queries
    GROUPS: tl.constexpr = _merged_groups(HEADS, L.head_dim, L.groups)
    release_product(input_buffers)
    sequence, start = tl.program_id(0), 128 * tl.program_id(1)
    _, first, end, share = divide_context(tl.load(lengths + sequence), window, splits)
    first_group = _stored(start, L) // 32
    group = tl.minimum(first_group + tl.arange(0, GROUPS), HEADS * L.groups - 1)[None, :, None]
    split = tl.arange(0, SPLITS)[:, None, None]
    used, entry = first + split * share < end, (sequence * HEADS + group // L.groups) * splits + split
    largest = tl.load(stats + 2 * entry, used, other=-1e30)
    top = tl.max(largest, 0, keep_dims=True)
    weights = tl.exp2(largest - top)
    total = tl.sum(weights * tl.load(stats + 2 * entry + 1, used, other=0.0), 0)
    if len(sinks) > 0:
        total += tl.sum(tl.exp2(sink_score(sinks[0], sequence * HEADS + group // L.groups) - top), 0)
    dim = group % L.groups * 32 + tl.arange(0, 32)[None, None, :]
    sums = tl.load(partial + entry * (32 * L.groups) + dim, used, other=0.0)
    merged = tl.reshape(tl.sum(weights * sums, 0) / total, (1, 32 * GROUPS))
    if L.bits[VALUE] < 16:
        merged = hadamard(merged, 32)
    n = start + tl.arange(0, 128)[None, :]
    if L.head_dim % 32 != 0:
        merged = tl.gather(merged, (_stored(n, L) - 32 * first_group) % (32 * GROUPS), 1)
    merged = tl.where(n < HEADS * L.head_dim, merged, 0.0)
    emit(input_buffers, merged, HEADS * L.head_dim, sequence + tl.zeros((1, 1), tl.int32), start)
