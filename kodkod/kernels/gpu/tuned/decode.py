"""Decode attention on the tensor cores, a warp for each split of each KV head. It fills `portable.decode`'s buffers.

Keys and transposed values are both A operands, decoded in registers; the 8 columns are query heads. Of a KV tile and
of each 128 dimensions, lane (g, t) holds

    keys     run i: token 4g + i, group t, in pairs of dimensions j and j + 16
    waves    of terms t, t + 4 and so on: tokens 4g to 4g + 3, each a cosine and a sine (see `portable.key_calibration`)
    scores   tokens 4g to 4g + 3, for heads 2t and 2t + 1
    values   run i: chunk g, in pairs of tokens 8t + i and 8t + 4 + i
    sums     chunk g, for heads 2t and 2t + 1

and a transpose of the weights of token 4g + i gives just the pairs that value run i needs. Where the head is narrower
than 128, the spare lanes repeat its last group or chunk, against queries of zero.

The queries of a group of rows (see `fusion.runs`) lie side by side, an even number of columns to a row, so that a
lane's two are of one row. Each *block* of 8 columns takes a warp. A split's warps run in one program, where they find
each other's KV tiles in the L1 cache.

A lane has no room for the sums of a head wider than 256. Such a block takes a warp for each *slice* of 256 dimensions,
which scores whole keys, a few passes at a time, and adds up only its own dimensions of the values. It reloads the
queries for each KV tile.
"""

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.runs import count_splits, find_group, split_tokens
from kodkod.kernels.gpu.portable.decode import capped
from kodkod.kernels.gpu.portable.kv_cache import KEY, VALUE, CacheLayout, tile_index
from kodkod.kernels.gpu.tuned import ptx
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS
from kodkod.kernels.gpu.tuned.unpack import centred_pair, load_planes, run_of
from kodkod.kernels.ops.attention import FEW_TERMS

HEADS = 8
GROUP_WARPS = 8  # of a program, in a step of several rows
_FEW = tl.constexpr(FEW_TERMS)


def registers_for(layout: CacheLayout) -> int:
    lean = layout.groups <= 4 and max(layout.bits) <= 4 and layout.terms == FEW_TERMS
    return MAX_REGISTERS if lean else ALL_REGISTERS


@triton.jit
def load_queries(q, real, lane, L: tl.constexpr):
    """For each 128 dimensions, the 16 pairs of head g that match a key run."""
    passes = ()
    PASSES: tl.constexpr = (L.groups + 3) // 4
    for part in tl.static_range(PASSES):
        passes += (_load_pass(q, real, lane, part, L),)
    return passes


@triton.jit
def _load_pass(q, real, lane, part, L: tl.constexpr):
    group = 4 * part + lane % 4
    words = load_planes(q + 16 * tl.minimum(group, L.groups - 1), 4, 4)
    pairs = ()
    for j in tl.static_range(16):
        pair = ptx.pick_bytes(words[j // 8][j // 2 % 4], words[2 + j // 8][j // 2 % 4], 0x5410 + 0x2222 * (j % 2))
        pairs += (tl.where(real & (group < L.groups), pair, 0),)
    return pairs


@triton.jit
def load_terms(key_means, head, kv_head, lane, L: tl.constexpr):
    """For each of the lane's terms, head g's coefficients, and where the lane's waves are among a KV tile's."""
    coefficients = key_means.coefficients.to(tl.pointer_type(tl.int32)) + head * L.terms + lane % 4
    terms = ()
    TERMS: tl.constexpr = L.terms  # Triton 3.6 takes a field of a constant for a plain integer
    for term in tl.static_range(0, TERMS, 4):
        row = tl.load(key_means.terms + kv_head * L.terms + term + lane % 4) if L.terms == _FEW else lane % 4
        terms += ((tl.load(coefficients + term).to(tl.uint32), 32 * row + lane // 4 * 4),)
    return terms


@triton.jit
def _score_means(waves, terms, zero, L: tl.constexpr):
    """The sums that `_score` starts from. A lane's load is two operands of half depth as it is."""
    low, high = (zero, zero, zero, zero), (zero, zero, zero, zero)
    places, early = (), ()
    for term in tl.static_range(len(terms)):
        # All terms come in order, so their loads share one address and differ by a constant.
        places += (waves + terms[term][1] + (0 if L.terms == _FEW else 4 * 32 * term),)
    EARLY: tl.constexpr = min(len(terms), 2)
    for term in tl.static_range(EARLY):  # in reverse, so that the last load is needed first
        early += (ptx.load4_early(places[EARLY - 1 - term]),)
    for term in tl.static_range(len(terms)):
        wave = early[EARLY - 1 - term] if term < EARLY else ptx.load4(places[term])
        low = ptx.mma_f16_half_depth(wave[0], wave[1], terms[term][0], low)
        high = ptx.mma_f16_half_depth(wave[2], wave[3], terms[term][0], high)
    return low, high


@triton.jit
def _load_keys(kv_tile, lane, part, L: tl.constexpr):
    cell = lane // 4 * L.groups + tl.minimum(4 * part + lane % 4, L.groups - 1)
    planes = load_planes(kv_tile + L.planes[KEY] // 2 + 4 * cell, L.bits[KEY], 32 * L.groups)
    scales = ()
    if L.bits[KEY] < 16:
        halves = ptx.load2_early(kv_tile + L.scales[KEY] // 2 + 2 * cell)
        scales = ptx.h2_spread(halves[0]) + ptx.h2_spread(halves[1])
    return planes, scales


@triton.jit
def _load_values(kv_tile, lane, PASS: tl.constexpr, L: tl.constexpr):
    chunk = tl.minimum(8 * PASS + lane // 4, 2 * L.groups - 1)
    planes = load_planes(kv_tile + L.planes[VALUE] // 2 + 16 * chunk + lane % 4 * 4, L.bits[VALUE], 32 * L.groups)
    scales = ()
    if L.bits[VALUE] < 16:
        scales = ptx.load4_early(kv_tile + L.scales[VALUE] // 2 + chunk // 2 * 16 + lane % 4 * 4)
    return planes, scales


@triton.jit
def _decode(loaded, RUN: tl.constexpr):
    BITS: tl.constexpr = len(loaded[0])
    run = run_of(loaded[0], RUN)
    if BITS == 16:
        pairs = run
    else:
        scale = loaded[1][RUN]
        half_step = ptx.h2_mul(scale, ptx.word(((15 - BITS) << 10) * 0x10001))  # scale / 2^BITS
        pairs = ()
        for pair in tl.static_range(16):
            pairs += (ptx.h2_fma(centred_pair(run, pair, 1 - BITS), scale, half_step),)
    return pairs


@triton.jit
def _score(keys, queries, start, TURING: tl.constexpr):
    """scores[2 * i + h] is token 4g + i against head 2t + h."""
    scores = ()
    for tile in tl.static_range(2):
        c = start[tile]
        for part in tl.static_range(len(keys)):
            upper, lower = _decode(keys[part], 2 * tile), _decode(keys[part], 2 * tile + 1)
            for j in tl.static_range(0, 16, 2):
                a = (upper[j], lower[j], upper[j + 1], lower[j + 1])
                c = ptx.mma_f16(a, (queries[part][j], queries[part][j + 1]), c, TURING)
        scores += c
    return scores


@triton.jit
def _softmax(scores, HEAD: tl.constexpr, seen, scale, largest, total, L: tl.constexpr):
    """One head's step of the running softmax. `total` stays this lane's share until the end."""
    scaled = ()
    top = largest
    for i in tl.static_range(4):
        scaled += (tl.where(seen[i], capped(scores[2 * i + HEAD] * scale, L), -1e30),)
        top = tl.maximum(top, scaled[i])
    for bit in tl.static_range(2, 5):
        top = tl.maximum(top, ptx.swap_lanes(top, 1 << bit))
    decay = tl.exp2(largest - top)
    total *= decay
    weights = ()
    for i in tl.static_range(4):
        weight = tl.exp2(scaled[i] - top)
        total += weight
        weights += (weight.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32),)
    return weights, decay, top, total


@triton.jit
def _weigh(scores, seen, scale, largest, total, L: tl.constexpr):
    """Both heads' step, with the weights transposed for `_add_values`."""
    even, even_decay, even_largest, even_total = _softmax(scores, 0, seen, scale, largest[0], total[0], L)
    odd, odd_decay, odd_largest, odd_total = _softmax(scores, 1, seen, scale, largest[1], total[1], L)
    weights = ()
    for i in tl.static_range(4):
        weights += (ptx.transpose(even[i] | (odd[i] << 16)),)
    return weights, (even_decay, odd_decay), (even_largest, odd_largest), (even_total, odd_total)


@triton.jit
def _add_values(sums, values, weights, decay, TURING: tl.constexpr):
    """sums[m][2 * d + h] is dimension 2m + d of the lane's chunk, for head 2t + h."""
    result = ()
    for m in tl.static_range(8):
        result += ((sums[m][0] * decay[0], sums[m][1] * decay[1], sums[m][2] * decay[0], sums[m][3] * decay[1]),)
    for i in tl.static_range(0, 4, 2):
        first, second = _decode(values, i), _decode(values, i + 1)
        before, result = result, ()
        for m in tl.static_range(8):
            a = (first[2 * m], first[2 * m + 1], second[2 * m], second[2 * m + 1])
            result += (ptx.mma_f16(a, (weights[i], weights[i + 1]), before[m], TURING),)
    return result


@triton.jit
def empty_state(zero, PASSES: tl.constexpr):
    """The sums for each 128 dimensions, and each of the lane's two heads' largest score and total weight."""
    tile = (zero, zero, zero, zero)
    sums = ()
    for _ in tl.static_range(PASSES):
        sums += ((tile, tile, tile, tile, tile, tile, tile, tile),)
    return sums, (zero - 1e30, zero - 1e30), (zero, zero)


@triton.jit
def attend_tile(kv_tile, waves, queries, terms, state, seen, scale, lane, L: tl.constexpr, TURING: tl.constexpr):
    sums, largest, total = state
    keys, values = (), ()
    ROOM: tl.constexpr = 32 if len(queries) == 1 else 24  # in loads, beside the queries and the sums
    EARLY: tl.constexpr = len(queries) * (L.bits[KEY] + L.bits[VALUE]) <= ROOM
    for part in tl.static_range(len(queries) if EARLY else 0):
        values += (_load_values(kv_tile, lane, part, L),)
    for part in tl.static_range(len(queries)):  # needed first, so they hold the values' loads at the top
        keys += (_load_keys(kv_tile, lane, part, L),)
    scores = _score(keys, queries, _score_means(waves, terms, tl.zeros_like(total[0]), L), TURING)
    weights, decay, largest, total = _weigh(scores, seen, scale, largest, total, L)
    result = ()
    for part in tl.static_range(len(queries)):
        loaded = values[part] if EARLY else _load_values(kv_tile, lane, part, L)
        result += (_add_values(sums[part], loaded, weights, decay, TURING),)
    return result, largest, total


@triton.jit
def _attend_slice(kv_tile, waves, query, terms, state, seen, scale, lanes, L: tl.constexpr, TURING: tl.constexpr):
    """`attend_tile` for a wide head. query: where head g lies. lanes: the lane, and that with 64 added for each slice
    before this one."""
    sums, largest, total = state
    AT_ONCE: tl.constexpr = 1 if L.bits[KEY] == 16 else 2
    start = _score_means(waves, terms, tl.zeros_like(total[0]), L)
    # Unrolled, the assembler would load so much ahead that it spills.
    for first in tl.range(0, _uniform(tl.full((), (L.groups + 3) // 4, tl.int32)), AT_ONCE):
        keys, queries = (), ()
        for part in tl.static_range(AT_ONCE):
            keys += (_load_keys(kv_tile, lanes[0], first + part, L),)
            queries += (_load_pass(query, lanes[0] >= 0, lanes[0], first + part, L),)
        scores = _score(keys, queries, start, TURING)
        start = (scores[0], scores[1], scores[2], scores[3]), (scores[4], scores[5], scores[6], scores[7])
    weights, decay, largest, total = _weigh(start[0] + start[1], seen, scale, largest, total, L)
    result = ()
    for part in tl.static_range(len(sums)):
        result += (_add_values(sums[part], _load_values(kv_tile, lanes[1], part, L), weights, decay, TURING),)
    return result, largest, total


@triton.jit
def _store_head(partial, stats, state, HEAD: tl.constexpr, real, lane, L: tl.constexpr):
    total = state[2][HEAD]
    for bit in tl.static_range(2, 5):
        total += ptx.swap_lanes(total, 1 << bit)
    tl.store(stats, state[1][HEAD], real & (lane < 4))
    tl.store(stats + 1, total, real & (lane < 4))
    for part in tl.static_range(len(state[0])):
        chunk = 8 * part + lane // 4
        for dim in tl.static_range(16):
            value = state[0][part][dim // 2][dim % 2 * 2 + HEAD]
            tl.store(partial + 16 * chunk + dim, value, real & (chunk < 2 * L.groups))


@triton.jit
def _uniform(x):
    """Tells the assembler that a warp's lanes agree on x, so that it can be kept out of their registers."""
    return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def _own_warp():
    """A scalar that differs between a program's warps, so that each can branch and loop by itself. No barrier may
    depend on it."""
    return _uniform(tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1) >> 5)


@triton.jit
def _query_of(column, group, kv_head, L: tl.constexpr):
    """A column's row within its group, its index among the step's rows and heads, and whether it exists."""
    PITCH: tl.constexpr = L.queries + L.queries % 2
    first_row, _, rows = group
    row, query = tl.minimum(column // PITCH, rows - 1), column % PITCH
    head = ((first_row + row) * L.kv_heads + kv_head) * L.queries + tl.minimum(query, L.queries - 1)
    return row, head, (column < rows * PITCH) & (query < L.queries)


@triton.jit
def _attend_block(
    buffers, key_means, table, group, block, unit, cuts, scale, lane, L: tl.constexpr, TURING: tl.constexpr
):
    """One warp's work: a block of a group's columns, on one split of one KV head. Each lane masks the KV tiles for its
    own row, and one that the row does not see at all leaves its bits as they are."""
    SLICES: tl.constexpr = L.slices
    cache, q, partial, stats = buffers
    value_lane = lane
    if SLICES > 1:
        block, value_lane = block // SLICES, lane + block % SLICES * 64
    window, splits, room = cuts
    kv_head, split, length = unit % L.kv_heads, unit // L.kv_heads, group[1]
    start = split_tokens(length + _query_of(8 * block, group, kv_head, L)[0], window, splits, split)[0]
    stop = split_tokens(length + _query_of(8 * block + 7, group, kv_head, L)[0], window, splits, split)[1]
    if start < stop:
        _, head, real = _query_of(8 * block + lane // 4, group, kv_head, L)
        query = q.to(tl.pointer_type(tl.int32)) + head * (16 * L.groups)
        queries = load_queries(query, real, lane, L) if SLICES == 1 else ()
        waves, terms = 0, ()
        if L.bits[KEY] < 16:
            waves = key_means[0].waves.to(tl.pointer_type(tl.int32))
            terms = load_terms(key_means[0], head, kv_head, lane, L)
        row = _query_of(8 * block + lane % 4 * 2, group, kv_head, L)[0]
        visible, hidden = split_tokens(length + row, window, splits, split)
        first_token, tokens = lane // 4 * 4 - visible, tl.maximum(hidden - visible, 0).to(tl.uint32)
        state = empty_state(tl.zeros_like(lane).to(tl.float32), len(queries) if SLICES == 1 else 2)
        page, end = tl.load(table + start // 32 // L.page_tiles), (stop + 31) // 32
        for index in range(start // 32, end):
            kv_tile = cache.to(tl.pointer_type(tl.int32)) + tile_index(page, index, kv_head, L) * (L.size // 2)
            page = tl.load(table + tl.minimum(index + 1, end - 1) // L.page_tiles)  # a trip ahead, to hide its latency
            seen = ()
            for i in tl.static_range(4):
                seen += ((32 * index + first_token + i).to(tl.uint32) < tokens,)
            tile_waves = waves + index * (32 * L.wave_rows)
            if SLICES > 1:
                lanes = lane, value_lane
                state = _attend_slice(kv_tile, tile_waves, query, terms, state, seen, scale, lanes, L, TURING)
            else:
                state = attend_tile(kv_tile, tile_waves, queries, terms, state, seen, scale, lane, L, TURING)
        again = _uniform(block)  # or what the stores need would be held in registers through the loop
        for parity in tl.static_range(2):
            _, head, real = _query_of(8 * again + lane % 4 * 2 + parity, group, kv_head, L)
            entry = head * room + split
            _store_head(partial + entry * (32 * L.groups), stats + 2 * entry, state, parity, real, value_lane, L)


@triton.jit(
    do_not_specialize=["tables", "lengths", "depths", "known", "lone_splits", "batch_splits", "table_stride", "window"]
)
def tuned_decode(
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
    TURING: tl.constexpr,
    WARPS: tl.constexpr,
):
    """A step of one row has one warp in each program, which spreads them over the card. Otherwise the warps of a
    group's programs take its work in turn, and a split's blocks go to one program, as far as it has warps.
    Grid: a row's programs, rows."""
    PITCH: tl.constexpr = L.queries + L.queries % 2
    buffers, lane = (cache, q, partial, stats), tl.arange(0, 32 * WARPS) % 32
    if WARPS == 1:
        BLOCKS: tl.constexpr = (PITCH + 7) // 8 * L.slices
        block, unit, cuts = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS, (window, lone_splits, lone_splits)
        _attend_block(buffers, key_means, tables, (0, tl.load(lengths), 1), block, unit, cuts, scale, lane, L, TURING)
    else:
        runs, row = (lengths, depths, known, lone_splits, batch_splits), tl.program_id(1)
        splits = _uniform(count_splits(runs, tl.num_programs(1)))
        first_row, length, rows = find_group(runs, row, window, splits)
        first_row, rows = _uniform(first_row), _uniform(rows)
        group = first_row, _uniform(length), rows
        blocks = tl.cdiv(rows * PITCH, 8) * L.slices
        # With spare ones, so that no split's blocks lie across two programs needlessly.
        slots = tl.where((rows == 1) | (blocks < 3), blocks, tl.where(blocks <= 4, 4, tl.cdiv(blocks, WARPS) * WARPS))
        first = ((row - first_row) * tl.num_programs(0) + tl.program_id(0)) * WARPS + _own_warp()
        table, cuts = tables + (first_row + rows - 1) * table_stride, (window, splits, lone_splits)
        for item in tl.range(first, slots * L.kv_heads * splits, rows * tl.num_programs(0) * WARPS, disable_licm=True):
            if item % slots < blocks:
                _attend_block(
                    buffers, key_means, table, group, item % slots, item // slots, cuts, scale, lane, L, TURING
                )
