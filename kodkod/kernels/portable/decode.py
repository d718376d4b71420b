"""Decode attention straight from the slabs, split along the context, and the merge of the splits.

A split leaves, for each head, its largest score (base 2), its sum of weights, and its weighted sum of values:

    stats    float32 [sequences, heads, splits, 2]
    partial  float32 [sequences, heads, splits, 32 * groups]

A split with no tokens writes nothing, and the merge knows which those are.
"""

import triton
import triton.language as tl

from kodkod.kernels.portable.blocks import hadamard, to_half
from kodkod.kernels.portable.slabs import KEYS, VALUES, read_slab, slab_index

MAX_SPLITS = 64


@triton.jit
def divide_context(length, window, splits):
    """The first visible token, and the slabs: the first, the end, and how many a split takes."""
    visible = tl.maximum(length - window, 0)
    first, end = visible // 32, (length + 31) // 32
    return visible, first, end, (end - first + splits - 1) // splits


@triton.jit(do_not_specialize=["tables", "lengths", "table_stride", "window"])
def portable_decode(
    cache, q, tables, lengths, partial, stats, table_stride, window, scale, L: tl.constexpr, HEADS: tl.constexpr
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
        largest = tl.full((HEADS, 1), -1e30, tl.float32)
        total = tl.zeros((HEADS, 1), tl.float32)
        sums = tl.zeros_like(queries).to(tl.float32)
        for index in range(first, tl.minimum(first + share, end)):
            page = tl.load(tables + sequence * table_stride + index // L.page_slabs)
            slab = cache + slab_index(page, index, kv_head, L) * L.size
            token = 32 * index + tl.arange(0, 32)[None, :]
            scores = tl.dot(queries, tl.trans(read_slab(slab, KEYS, L))) * scale
            scores = tl.where((token >= visible) & (token < length), scores, -1e30)
            new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
            decay, weights = tl.exp2(largest - new_largest), tl.exp2(scores - new_largest)
            total = total * decay + tl.sum(weights, 1, keep_dims=True)
            sums = tl.dot(weights.to(tl.float16), read_slab(slab, VALUES, L), sums * decay)
            largest = new_largest
        entry = head * tl.num_programs(1) + split
        tl.store(partial + entry * (32 * L.groups) + dim, sums, real)
        tl.store(stats + 2 * entry, largest, query < L.queries)
        tl.store(stats + 2 * entry + 1, total, query < L.queries)


@triton.jit(do_not_specialize=["lengths", "window", "splits"])
def merge_splits(partial, stats, lengths, out, window, splits, L: tl.constexpr, MAX_SPLITS: tl.constexpr):
    """out: float16 [sequences, heads, head_dim]. Grid: sequences, heads, groups."""
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    _, first, end, share = divide_context(tl.load(lengths + tl.program_id(0)), window, splits)
    split, dim = tl.arange(0, MAX_SPLITS)[:, None], 32 * tl.program_id(2) + tl.arange(0, 32)[None, :]
    used, entry = first + split * share < end, head * splits + split
    largest = tl.load(stats + 2 * entry, used, other=-1e30)
    weights = tl.exp2(largest - tl.max(largest))
    total = tl.sum(weights * tl.load(stats + 2 * entry + 1, used, other=0.0))
    sums = tl.load(partial + entry * (32 * L.groups) + dim, used, other=0.0)
    merged = tl.sum(weights * sums, 0, keep_dims=True) / total
    if L.bits[VALUES] < 16:
        merged = hadamard(merged, 32)
    tl.store(out + head * L.head_dim + dim, to_half(merged), dim < L.head_dim)
