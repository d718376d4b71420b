"""A decode step's attention in one launch, from one product's sums to the next one's inputs.

A program takes one row, up to 8 queries of a KV head, and a split of the context, counted from its end. It finishes its
own queries, and its warps take a KV tile each with `tuned.decode`'s code. The last program to arrive merges the splits
in order, and applies any gates, which it finishes from the same sums. Nobody waits.

A lone step has the splits of one row (see `fusion.runs`), and so its programs take several each. Those that read the
same KV tiles for different rows are neighbours in the grid, so that all but one find them in the L2 cache.

Only split 0 touches the *fresh* tiles, which are those that the step appends to. The rows of a draft, a *run*, share
theirs, so each row finishes the keys and values of the run's rows up to its own. The last row stores them in the cache.
The others store them in private copies of the fresh tiles, for which they read only tokens older than the run.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import InputBuffer, Sums, emit, finish, release_product
from kodkod.kernels.gpu.fusion.primitives import hadamard, is_last
from kodkod.kernels.gpu.fusion.runs import Runs, count_splits
from kodkod.kernels.gpu.portable.balance import even_parts
from kodkod.kernels.gpu.portable.decode import sink_score
from kodkod.kernels.gpu.portable.kv_cache import (
    KEY,
    VALUE,
    CacheLayout,
    copy_tokens,
    load_head,
    load_keys,
    load_values,
    store_queries,
    tile_index,
    tile_of_slot,
    write_head,
)
from kodkod.kernels.gpu.portable.prefill import side_by_side
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned.decode import HEADS, attend_tile, empty_state, load_queries, load_terms, registers_for
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS
from kodkod.kernels.ops.attention import GROUP, KV_TILE, AttentionSpec, PagedStep
from kodkod.kernels.ops.costs import MAX_KV_SPLITS
from kodkod.kernels.ops.weights import HADAMARD_BLOCK
from kodkod.system.units import MB

WARPS = 8
_COPY_BYTES = 16 * MB  # at most, which leaves room for the splits in what is planned for a decode step's attention
_MERGED_COLUMNS = 1024
_WARPS, _MERGED_SPLITS = tl.constexpr(WARPS), tl.constexpr(8)
_GATE_WINDOW = tl.constexpr(512)  # whole Hadamard blocks that hold the gates of 128 outputs, with any head up to 256


class Scratch(NamedTuple):
    """The launch's coefficients and sinks are laid out as the queries are."""

    queries: Tensor  # float16 [rows, batch splits, heads, 32 * groups]
    results: Tensor  # float32 [rows, lone splits, heads, 32 * groups]
    logs: Tensor  # float32 [rows, lone splits, heads]: of the softmax's denominator, in base 2
    copies: Tensor  # int16 [rows, blocks, fresh tiles, tile]
    tickets: Tensor  # int32 [rows, kv_heads], zero between launches


def _blocks(layout: CacheLayout) -> int:
    return layout.kv_heads * -(-layout.queries // HEADS)


def _fresh_tiles(rows: int) -> int:
    return (rows + 2 * KV_TILE - 2) // KV_TILE


class FusedDecode:
    """One layer's launches of `fused_decode`, for steps of up to `rows` rows."""

    def __init__(self, spec: AttentionSpec, target: Target, rows: int, device: torch.device) -> None:
        self._spec, self._target = spec, target
        self._tickets = torch.zeros(rows * spec.kv_heads, dtype=torch.int32, device=device)

    @staticmethod
    def serves(layout: CacheLayout, rows: int) -> bool:
        fresh = _fresh_tiles(rows)
        fits = fresh <= WARPS and 2 * rows * _blocks(layout) * fresh * layout.size <= _COPY_BYTES
        return fits and layout.head_dim % GROUP == 0 and layout.head_dim <= 256

    def _registers(self, layout: CacheLayout) -> int:
        return ALL_REGISTERS if self._target.turing else registers_for(layout)  # Turing would spill with fewer

    def runs(self, layout: CacheLayout, step: PagedStep) -> Runs:
        return Runs.of(step, self.splits(layout, 1), self.splits(layout, step.decodes))

    def splits(self, layout: CacheLayout, rows: int) -> int:
        """As many as load the card evenly, in one or two waves of programs."""
        places = self._target.multiprocessors * (2 if self._registers(layout) == MAX_REGISTERS else 1)
        units = rows * _blocks(layout)
        return even_parts(units, places, range(1, min(max(2 * places // units, 1), MAX_KV_SPLITS) + 1), 1.07)

    def __call__(
        self,
        cache: Tensor,
        layout: CacheLayout,
        qkv: tuple[Sums, int],
        operands: tuple[object, ...],
        step: PagedStep,
        input_buffers: tuple[InputBuffer, ...],
    ) -> None:
        """qkv: a product's sums and their splits. operands: the kernel's arguments from `cos` to `sinks`."""
        spec, rows, blocks = self._spec, step.decodes, _blocks(layout)
        runs, fresh = self.runs(layout, step), _fresh_tiles(rows)
        queries = cache.new_empty((rows, runs.batch_splits, spec.heads, spec.head_dim), dtype=torch.float16)
        results = cache.new_empty((rows, runs.lone_splits, spec.heads, spec.head_dim), dtype=torch.float32)
        copies = cache.new_empty(rows, blocks, fresh, layout.size)
        scratch = Scratch(queries, results, results.new_empty(results.shape[:3]), copies, self._tickets)
        # EXL3's inputs are emitted in whole Hadamard blocks, none of which may reach into another merge's columns.
        width, rotated = layout.queries * spec.head_dim, any(buffer.scales for buffer in input_buffers)
        merged = math.lcm(width, HADAMARD_BLOCK) if rotated else width
        most = HADAMARD_BLOCK if spec.gated and spec.head_dim % HADAMARD_BLOCK else _MERGED_COLUMNS  # see `_load_gates`
        columns = math.gcd(merged if rotated else triton.next_power_of_2(merged), most)
        pages = step.positions, step.slots, step.tables, step.tables.stride(0), *runs, spec.reach, fresh
        constants = merged // width, columns, spec.gated, layout, self._target.turing
        arguments = *qkv, *pages, spec.scale * math.log2(math.e), *operands, scratch, input_buffers, *constants
        grid = rows, blocks, runs.batch_splits
        launch(fused_decode, grid, cache, *arguments, num_warps=WARPS, num_stages=1, maxnreg=self._registers(layout))


@triton.jit
def _divide_context(positions, window, parts):
    """This row's position, its first visible token, the KV tiles of a split, and the splits that have any."""
    position = tl.load(positions + tl.program_id(0))
    visible = tl.maximum(position + 1 - window, 0)
    tiles = position // 32 + 1 - visible // 32
    share = tl.maximum(tl.cdiv(tiles, parts), _WARPS)
    return position, visible, share, tl.cdiv(tiles, share)


@triton.jit
def _find_run(positions, slots, tables, stride, L: tl.constexpr):
    """The first row of this program's run, and whether its own row stores the run's tokens in the cache. Of rows
    that have one slot, as a graph's spare ones do, only the last does."""
    PAGE: tl.constexpr = 32 * L.page_tiles
    own, row = tl.program_id(0), tl.arange(0, 32 * _WARPS)
    present = (row > 0) & (row <= own + 1) & (row < tl.num_programs(0))
    position, slot = tl.load(positions + row, present, other=0), tl.load(slots + row, present, other=-1)
    before = tl.load(slots + row - 1, present, other=-2)
    follows = position == tl.load(positions + row - 1, present, other=0) + 1
    turns = follows & (position % PAGE == 0)
    page = tl.load(tables + row * stride + position // PAGE - 1, turns, other=0)
    linked = follows & (before == tl.where(turns, page * PAGE + PAGE, slot) - 1)
    followed = (row == own + 1) & (linked | (slot == before))
    in_place = (tl.max(followed.to(tl.int32), 0) == 0) & (tl.program_id(1) < L.kv_heads)
    return tl.max(tl.where((row <= own) & ~linked, row, 0), 0), in_place


@triton.jit
def _append_run(qkv, splits, slots, tiles, run, cos, sin, norm, eps, key_means, L: tl.constexpr):
    cache, copies, table, kv_head = tiles
    first_row, start, in_place = run
    own = tl.program_id(0)
    if not in_place:
        for index in range(start // 32, (start + own - first_row) // 32 + 1):
            kv_tile = cache + tile_index(tl.load(table + index // L.page_tiles), index, kv_head, L) * L.size
            for part in tl.static_range(2):
                copy_tokens(kv_tile, copies + (index - start // 32) * L.size, start - 32 * index, part, L)
        tl.debug_barrier()
    for first in tl.range(first_row, own + 1, _WARPS, disable_licm=True):
        row = first + tl.arange(0, _WARPS)[:, None]
        real, row = row <= own, tl.minimum(row, own)
        position, slot, source = start + row - first_row, tl.load(slots + row), (splits, tl.num_programs(0), row)
        copy = copies + (position // 32 - start // 32) * L.size
        places = tl.where(in_place, tile_of_slot(cache, slot, kv_head, L), copy)
        values = load_values(qkv, source, kv_head, L)
        keys = load_keys(qkv, source, kv_head, position, cos, sin, norm, eps, key_means, L)
        write_head(places, slot, real, keys, KEY, L)
        write_head(places, slot, real, values, VALUE, L)


@triton.jit
def _attend_split(tiles, q, key_means, entry, real, span, scale, L: tl.constexpr, TURING: tl.constexpr):
    """span: the split's first visible token, its end, and the first KV tile that is read from a copy.
    entry: of the block's first query, of which `real` exist. A spare warp sees nothing of the first tile."""
    cache, copies, table, kv_head = tiles
    visible, end, copied = span
    thread = tl.arange(0, 32 * _WARPS)
    lane, first, trips = thread % 32, visible // 32, tl.cdiv((end + 31) // 32 - visible // 32, _WARPS)
    head = entry + tl.minimum(lane // 4, real - 1)
    queries = load_queries(q.to(tl.pointer_type(tl.int32)) + head * (16 * L.groups), lane // 4 < real, lane, L)
    waves, terms = 0, ()
    if L.bits[KEY] < 16:
        waves = key_means[0].waves.to(tl.pointer_type(tl.int32))
        terms = load_terms(key_means[0], head, kv_head, lane, L)
    state = empty_state(tl.zeros_like(thread).to(tl.float32), len(queries))
    wanted = (end - 1) // 32 - thread // 32
    index = tl.maximum(wanted, first)
    kv_tile = cache + tile_index(tl.load(table + index // L.page_tiles), index, kv_head, L) * L.size
    kv_tile = tl.where(index >= copied, copies + (index - copied) * L.size, kv_tile)  # all in the first trip
    for _ in range(trips):
        following = tl.maximum(wanted - _WARPS, first)
        page = tl.load(table + following // L.page_tiles)  # a trip ahead, to hide its latency
        seen = ()
        for i in tl.static_range(4):
            seen += ((32 * wanted + lane // 4 * 4 + i - visible).to(tl.uint32) < (end - visible).to(tl.uint32),)
        words, tile_waves = (
            kv_tile.to(tl.pointer_type(tl.int32)),
            waves + tl.maximum(wanted, first) * (32 * L.wave_rows),
        )
        state = attend_tile(words, tile_waves, queries, terms, state, seen, scale, lane, L, TURING)
        kv_tile, wanted = cache + tile_index(page, following, kv_head, L) * L.size, wanted - _WARPS
    return state


@triton.jit
def _store_split(scratch, state, entry, real, L: tl.constexpr):
    """Adds up the warps. The axes are the warp, the lane's g and t, a dimension of its chunk, and a head's parity."""
    sums, largest, total = state
    largest = tl.reshape(side_by_side(largest), (_WARPS, 8, 4, 1, 2))
    top = tl.max(largest, 0, keep_dims=True)
    weights = tl.exp2(largest - top)
    total = tl.sum(tl.fma(tl.reshape(side_by_side(total), (_WARPS, 8, 4, 1, 2)), weights, 0.0), 1, keep_dims=True)
    total = tl.sum(total, 0, keep_dims=True)
    g, dim = tl.arange(0, 8)[None, :, None, None, None], tl.arange(0, 16)[None, None, None, :, None]
    query = 2 * tl.arange(0, 4)[None, None, :, None, None] + tl.arange(0, 2)[None, None, None, None, :]
    tl.store(scratch.logs + entry + query + 0 * g, top + tl.log2(total), (query < real) & (g == 0))
    weights /= total
    for part in tl.static_range(len(sums)):
        registers = ()
        for m in tl.static_range(8):
            registers += sums[part][m]
        result = tl.sum(tl.reshape(side_by_side(registers), (_WARPS, 8, 4, 16, 2)) * weights, 0, keep_dims=True)
        column = 16 * (8 * part + g) + dim
        tl.store(
            scratch.results + (entry + query) * L.head_dim + column, result, (query < real) & (column < L.head_dim)
        )


@triton.jit
def _load_gates(qkv, splits, start, COLUMNS: tl.constexpr, L: tl.constexpr):
    """The gates of this row's outputs from `start` on. EXL3's sums are finished in whole Hadamard blocks, so where
    gates share those with queries, they are picked from a window."""
    n, row = start + tl.arange(0, COLUMNS)[None, :], tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    column = n + (n // L.head_dim + 1) * L.head_dim
    if len(qkv.accumulators[0].scales) > 0 and L.head_dim % 128 != 0:
        first = (start + (start // L.head_dim + 1) * L.head_dim) // 128 * 128
        window = finish(qkv, 0, splits, tl.num_programs(0), row, first + tl.arange(0, _GATE_WINDOW)[None, :])
        gates = tl.gather(window, column - first, 1)
    else:
        gates = finish(qkv, 0, splits, tl.num_programs(0), row, column)
    return gates


@triton.jit
def _merge(scratch, sinks, room, used, start, stop, COLUMNS: tl.constexpr, L: tl.constexpr):
    """This row's outputs from `start` on, and zero past `stop`. A thread adds up all the splits of its own."""
    HEADS: tl.constexpr = L.kv_heads * L.queries
    n, first = start + tl.arange(0, COLUMNS)[None, :], tl.program_id(0) * room * HEADS
    head = tl.minimum(n, stop - 1) // L.head_dim
    sums = tl.zeros((1, COLUMNS), tl.float32)
    largest, total = sums - 1e30, sums
    if len(sinks) > 0:
        largest, total = sink_score(sinks[0], tl.program_id(0) * tl.num_programs(2) * HEADS + head), total + 1.0
    for batch in range(0, used, _MERGED_SPLITS):
        logs, results, top = (), (), largest
        for index in tl.static_range(_MERGED_SPLITS):
            present, entry = (n < stop) & (batch + index < used), first + (batch + index) * HEADS
            logs += (tl.load(scratch.logs + head + entry, present, other=-1e30, cache_modifier=".cg"),)
            result = scratch.results + entry * L.head_dim + n
            results += (tl.load(result, present, other=0.0, cache_modifier=".cg"),)
            top = tl.maximum(top, logs[index])
        decay = tl.exp2(largest - top)
        sums, total, largest = sums * decay, total * decay, top
        for index in tl.static_range(_MERGED_SPLITS):
            weight = tl.exp2(logs[index] - top)
            sums, total = sums + weight * results[index], total + weight
    merged = sums / total
    if L.bits[VALUE] < 16:
        merged = hadamard(merged, 32)
    return merged


@triton.jit(
    do_not_specialize=[
        "splits",
        "positions",
        "slots",
        "tables",
        "stride",
        "lengths",
        "depths",
        "known",
        "lone_splits",
        "batch_splits",
        "window",
        "fresh",
    ]
)
def fused_decode(
    cache,
    qkv,
    splits,
    positions,
    slots,
    tables,
    stride,
    lengths,
    depths,
    known,
    lone_splits,
    batch_splits,
    window,
    fresh,
    scale,
    cos,
    sin,
    gains,
    q_norm,
    k_norm,
    eps,
    key_means,
    sinks,
    scratch,
    input_buffers,
    MERGED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    L: tl.constexpr,
    TURING: tl.constexpr,
):
    """splits: of the product `qkv`. The outputs of MERGED KV heads share a ticket, and are emitted COLUMNS at a time.
    Grid: rows, KV heads times blocks of 8 queries, batch splits."""
    release_product(input_buffers)
    kv_head, split, row = tl.program_id(1) % L.kv_heads, tl.program_id(2), tl.program_id(0)
    parts = count_splits((lengths, depths, known, lone_splits, batch_splits), tl.num_programs(0))
    position, _, _, used = _divide_context(positions, window, parts)
    if split >= used:
        return

    first_query = tl.program_id(1) // L.kv_heads * 8
    first_head, real = kv_head * L.queries + first_query, tl.minimum(L.queries - first_query, 8)
    entries = (row * tl.num_programs(2) + split) * (L.kv_heads * L.queries)
    head, one = first_head + tl.minimum(tl.arange(0, 8), real - 1)[:, None], tl.zeros((1, 1), tl.int32)
    source, q, at = (splits, tl.num_programs(0), row + 0 * head), scratch.queries, position + one
    places = entries + head, tl.arange(0, 8)[:, None] < real
    projected = load_head(qkv, 0, source, 2 * head if GATED else head, L)
    store_queries(q, places, projected, head, kv_head, at, cos, sin, gains, q_norm, eps, key_means, sinks, L)
    copies = scratch.copies + (row * tl.num_programs(1) + tl.program_id(1)) * fresh * L.size
    tiles, copied = (cache, copies, tables + row * stride, kv_head), position // 32 + 1
    # With only queries, an earlier layer has appended to this cache.
    if len(qkv.accumulators) > 1:  # noqa: SIM102
        if split == 0:
            first_row, in_place = _find_run(positions, slots, tables, stride, L)
            start = position - row + first_row
            _append_run(qkv, splits, slots, tiles, (first_row, start, in_place), cos, sin, k_norm, eps, key_means, L)
            copied = tl.where(in_place, copied, start // 32)
    tl.debug_barrier()

    own = split
    while tl.condition(own < used, disable_licm=True):
        again = _divide_context(positions, window, parts)  # since the loop within has no register to spare
        last, earliest, size = again[0], again[1], again[2]
        end = last // 32 + 1 - own * size
        span = tl.maximum(32 * (end - size), earliest), tl.minimum(32 * end, last + 1), copied
        state = _attend_split(tiles, q, key_means, entries + first_head, real, span, scale, L, TURING)
        _store_split(scratch, state, (row * lone_splits + own) * (L.kv_heads * L.queries) + first_head, real, L)
        own, used = own + tl.num_programs(2), _divide_context(positions, window, parts)[3]  # likewise

    leader = kv_head // MERGED * MERGED
    members, counter = tl.minimum(L.kv_heads - leader, MERGED), scratch.tickets + row * L.kv_heads + leader
    if is_last(counter, tl.minimum(used, tl.num_programs(2)) * members * (tl.num_programs(1) // L.kv_heads)):
        tl.store(counter, 0)
        WIDTH: tl.constexpr = L.queries * L.head_dim
        for column in range(leader * WIDTH, (leader + members) * WIDTH, COLUMNS):
            merged = _merge(scratch, sinks, lone_splits, used, column, (leader + members) * WIDTH, COLUMNS, L)
            if GATED:
                merged *= tl.sigmoid(_load_gates(qkv, splits, column, COLUMNS, L))
            emit(input_buffers, merged, (leader + members) * WIDTH, row + tl.zeros((1, 1), tl.int32), column)
