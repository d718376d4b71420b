"""Decode attention straight from the KV tiles, split along the context, and the merge of the splits.

A split leaves, for each head, its largest score (base 2), its sum of weights, and its weighted sum of values:

    stats    float32 [sequences, heads, splits, 2]
    partial  float32 [sequences, heads, splits, 32 * groups]

`fusion.runs` says how many splits there are. One with no tokens leaves nothing valid, and the merge knows which.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.operands import emit, release_product
from kodkod.kernels.gpu.fusion.primitives import hadamard, ordered_sum
from kodkod.kernels.gpu.fusion.runs import count_splits, find_group, split_tokens
from kodkod.kernels.gpu.portable.kv_cache import KEY, SLICE, VALUE, read_kv_tile, tile_index

_SLICE = tl.constexpr(SLICE)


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
def load_terms(key_means, head, real, kv_head, L: tl.constexpr):
    """The coefficients [heads, 2 * term_block], and their waves in the first KV tile [2 * term_block, 32]."""
    across, down = tl.arange(0, 2 * L.term_block)[None, :], tl.arange(0, 2 * L.term_block)[:, None]
    entries = key_means.coefficients + head * (2 * L.terms) + across
    row = tl.load(key_means.terms + kv_head * L.terms + down // 2, down < 2 * L.terms, other=0)
    waves = key_means.waves + 2 * (32 * row + tl.arange(0, 32)[None, :]) + down % 2
    return tl.load(entries, real & (across < 2 * L.terms), other=0.0), waves


@triton.jit
def _attend_block(buffers, key_means, table, group, block, unit, cuts, scale, L: tl.constexpr, HEADS: tl.constexpr):
    """A block of a group's queries, on one split of one KV head. No sum's order depends on HEADS, and a KV tile that
    a row does not see leaves its bits as they are."""
    cache, q, partial, stats = buffers
    first_row, length, rows = group
    window, splits, room = cuts
    kv_head, split = unit % L.kv_heads, unit // L.kv_heads
    start, stop = (
        split_tokens(length, window, splits, split)[0],
        split_tokens(length + rows - 1, window, splits, split)[1],
    )
    if start < stop:
        DIMS: tl.constexpr = min(L.dim_block, _SLICE)
        column, across = block // L.slices * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
        dim = block % L.slices * DIMS + across
        row, real = column // L.queries, column < rows * L.queries
        head = ((first_row + row) * L.kv_heads + kv_head) * L.queries + column % L.queries
        visible, hidden = split_tokens(length + row, window, splits, split)
        queries = tl.load(q + head * (32 * L.groups) + dim, real & (dim < 32 * L.groups), other=0.0)
        if L.bits[KEY] < 16:
            coefficients, waves = load_terms(key_means[0], head, real, kv_head, L)
        largest = tl.full((HEADS, 1), -1e30, tl.float32)
        totals = tl.zeros((HEADS, 32), tl.float32)
        sums = tl.zeros_like(queries).to(tl.float32)
        for index in range(start // 32, (stop + 31) // 32):
            kv_tile = cache + tile_index(tl.load(table + index // L.page_tiles), index, kv_head, L) * L.size
            token = 32 * index + tl.arange(0, 32)[None, :]
            if L.slices == 1:
                scores = tl.dot(queries, tl.trans(read_kv_tile(kv_tile, dim, KEY, L)))
            else:  # a whole head would not fit Turing's shared memory
                scores = tl.zeros((HEADS, 32), tl.float32)
                for first in range(0, 32 * L.groups, DIMS):
                    own = first + across
                    part = tl.load(q + head * (32 * L.groups) + own, real & (own < 32 * L.groups), other=0.0)
                    scores = tl.dot(part, tl.trans(read_kv_tile(kv_tile, own, KEY, L)), scores)
            if L.bits[KEY] < 16:
                scores = tl.dot(coefficients, tl.load(waves + index * (2 * 32 * L.wave_rows)), scores)
            scores = tl.where((token >= visible) & (token < hidden), capped(scores * scale, L), -1e30)
            new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
            decay, weights = tl.exp2(largest - new_largest), tl.exp2(scores - new_largest)
            totals = tl.fma(totals, decay, weights)
            sums = tl.dot(weights.to(tl.float16), read_kv_tile(kv_tile, dim, VALUE, L), sums * decay)
            largest = new_largest
        entry = head * room + split
        tl.store(partial + entry * (32 * L.groups) + dim, sums, real & (dim < 32 * L.groups))
        real &= block % L.slices == 0
        tl.store(stats + 2 * entry, largest, real)
        tl.store(stats + 2 * entry + 1, ordered_sum(totals, 1), real)


@triton.jit
def _attend_group(buffers, key_means, table, group, cuts, scale, L: tl.constexpr, HEADS: tl.constexpr):
    """The programs of a group's rows take its work in turn."""
    first_row, _, rows = group
    blocks, first = (
        tl.cdiv(rows * L.queries, HEADS) * L.slices,
        (tl.program_id(1) - first_row) * tl.num_programs(0) + tl.program_id(0),
    )
    for item in tl.range(first, blocks * L.kv_heads * cuts[1], rows * tl.num_programs(0), disable_licm=True):
        _attend_block(buffers, key_means, table, group, item % blocks, item // blocks, cuts, scale, L, HEADS)


@triton.jit(
    do_not_specialize=["tables", "lengths", "depths", "known", "lone_splits", "batch_splits", "table_stride", "window"]
)
def portable_decode(
    cache,
    q,
    partial,
    stats,
    tables,
    lengths,
    depths,
    known,
    lone_splits,
    batch_splits,
    table_stride,
    window,
    scale,
    key_means,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
):
    """A program takes HEADS queries at a time, or GROUP_HEADS where several rows have more between them.
    Grid: a row's programs, rows."""
    runs, buffers = (lengths, depths, known, lone_splits, batch_splits), (cache, q, partial, stats)
    splits = count_splits(runs, tl.num_programs(1))
    group = find_group(runs, tl.program_id(1), window, splits)
    first_row, _, rows = group
    table, cuts = tables + (first_row + rows - 1) * table_stride, (window, splits, lone_splits)
    if GROUP_HEADS > HEADS and (rows > 1) & (rows * L.queries > HEADS):
        _attend_group(buffers, key_means, table, group, cuts, scale, L, GROUP_HEADS)
    else:
        _attend_group(buffers, key_means, table, group, cuts, scale, L, HEADS)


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


@triton.jit(do_not_specialize=["lengths", "depths", "known", "lone_splits", "batch_splits", "window"])
def merge_splits(
    partial,
    stats,
    lengths,
    depths,
    known,
    lone_splits,
    batch_splits,
    window,
    sinks,
    input_buffers,
    L: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Emits the heads side by side, as the next product's inputs. Grid: sequences, 128 outputs."""
    HEADS: tl.constexpr = L.kv_heads * L.queries
    GROUPS: tl.constexpr = _merged_groups(HEADS, L.head_dim, L.groups)
    release_product(input_buffers)
    sequence, start = tl.program_id(0), 128 * tl.program_id(1)
    splits = count_splits((lengths, depths, known, lone_splits, batch_splits), tl.num_programs(0))
    first_group = _stored(start, L) // 32
    group = tl.minimum(first_group + tl.arange(0, GROUPS), HEADS * L.groups - 1)[None, :, None]
    split = tl.arange(0, SPLITS)[:, None, None]
    visible, hidden = split_tokens(tl.load(lengths + sequence), window, splits, split)
    used, entry = visible < hidden, (sequence * HEADS + group // L.groups) * lone_splits + split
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
