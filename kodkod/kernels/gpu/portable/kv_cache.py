"""The cache as the Triton backends store it, and how tokens get in and out. `reference.attention` defines the codes.

A *KV tile* is 32 tokens of one KV head, and the cache is int16 [slots / 32][kv_heads][tile]. 16 consecutive values of a
token, a *chunk*, make a little-endian string of B 16-bit words, with word b in plane b. FP16 is the case B = 16.

    key planes    [b][token // 4][group][token % 4][chunk % 2]
    value planes  [b][chunk][token // 8][token % 4][token // 4 % 2]
    key scales    [token // 4][group][token % 4]                      float16, if quantized
    value scales  [group][token // 8][token % 4][token // 4 % 2]      likewise

These orders make 16 aligned bytes a lane's share of a tensor-core operand, while no 16-bit word spans two tokens, so
appending is plain stores.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.operands import finish
from kodkod.kernels.gpu.fusion.primitives import hadamard, to_half
from kodkod.kernels.gpu.portable.key_calibration import (
    calibrated,
    key_scale_of,
    omitted_score,
    store_coefficients,
    tile_means,
    turned,
)
from kodkod.kernels.ops.attention import GROUP, KV_TILE, AttentionSpec, all_terms

KEY, VALUE = tl.constexpr(0), tl.constexpr(1)
SLICE = 256


class Sinks(NamedTuple):
    """`Cache.sinks`. Kernels take a tuple of one or none."""

    logits: Tensor
    scale: float  # of the scores
    shifted: Tensor  # float32 [rows, heads]: less the constant that this step's queries' scores lack


class CacheLayout(NamedTuple):
    """A kernel's constants. Offsets count 16-bit words, and pairs are for keys and values."""

    kv_heads: int
    queries: int  # for each KV head
    head_dim: int
    groups: int
    dim_block: int  # 32 * groups, rounded up to a power of two
    terms: int  # of the key calibration
    term_block: int  # rounded up likewise
    wave_rows: int
    page_tiles: int
    bits: tuple[int, int]
    planes: tuple[int, int]
    scales: tuple[int, int]
    size: int
    halved: int  # see `AttentionSpec.order`
    centred: bool  # see `AttentionSpec`
    softcap: float  # in base 2, or 0
    value_eps: float  # of the values' norm, or 0
    slices: int  # of up to 256 dimensions. In a decode step, each slice of a head's result is added up apart

    @classmethod
    def of(cls, spec: AttentionSpec, terms: int) -> "CacheLayout":
        groups, queries = spec.stored_dim // GROUP, spec.heads // spec.kv_heads
        plane, scales = 2 * groups * KV_TILE, groups * KV_TILE
        codes = (spec.key_bits + spec.value_bits) * plane
        value_scales = codes + (scales if spec.key_bits < 16 else 0)
        return cls(
            kv_heads=spec.kv_heads,
            queries=queries,
            head_dim=spec.head_dim,
            groups=groups,
            dim_block=triton.next_power_of_2(spec.stored_dim),
            terms=terms,
            term_block=triton.next_power_of_2(terms),
            wave_rows=all_terms(spec.head_dim),
            page_tiles=spec.page_size // KV_TILE,
            bits=(spec.key_bits, spec.value_bits),
            planes=(0, spec.key_bits * plane),
            scales=(codes, value_scales),
            size=value_scales + (scales if spec.value_bits < 16 else 0),
            halved=spec.head_dim // 2 if spec.halved is None else spec.halved,
            centred=spec.centred,
            softcap=(spec.softcap or 0.0) * math.log2(math.e),
            value_eps=spec.value_eps or 0.0,
            slices=triton.cdiv(spec.stored_dim, SLICE),
        )


@triton.jit
def _code_offset(token, chunk, PART: tl.constexpr, L: tl.constexpr):
    if PART == KEY:
        offset = (token // 4 * L.groups + chunk // 2) * 8 + token % 4 * 2 + chunk % 2
    else:
        offset = (chunk * 4 + token // 8) * 8 + token % 4 * 2 + token // 4 % 2
    return L.planes[PART] + offset


@triton.jit
def _scale_offset(token, group, PART: tl.constexpr, L: tl.constexpr):
    if PART == KEY:
        offset = (token // 4 * L.groups + group) * 4 + token % 4
    else:
        offset = (group * 4 + token // 8) * 8 + token % 4 * 2 + token // 4 % 2
    return L.scales[PART] + offset


@triton.jit
def tile_index(page, kv_tile, kv_head, L: tl.constexpr):
    """The index in the cache of a sequence's `kv_tile`, which lies in `page`."""
    return (page.to(tl.int64) * L.page_tiles + kv_tile % L.page_tiles) * L.kv_heads + kv_head


@triton.jit
def read_kv_tile(kv_tile, dim, PART: tl.constexpr, L: tl.constexpr):
    """float16 [32, D] for the dimensions [1, D], still rotated if quantized. Any past the end repeat the last."""
    return read_tokens(kv_tile, tl.arange(0, 32)[:, None], dim, PART, L)


@triton.jit
def read_tokens(kv_tile, token, dim, PART: tl.constexpr, L: tl.constexpr):
    """The same for any tokens [32, 1], each of which may have its own `kv_tile`."""
    BITS: tl.constexpr = L.bits[PART]
    dim = tl.minimum(dim, 32 * L.groups - 1)
    chunk = kv_tile + _code_offset(token, dim // 16, PART, L)
    start = dim % 16 * BITS
    low = tl.load(chunk + start // 16 * (64 * L.groups))
    if BITS == 16:
        values = low.to(tl.float16, bitcast=True)
    else:
        high = tl.load(chunk + (start + BITS - 1) // 16 * (64 * L.groups))
        codes = (((low.to(tl.int32) & 0xFFFF) | (high.to(tl.int32) << 16)) >> (start % 16)) & ((1 << BITS) - 1)
        scales = tl.load(kv_tile + _scale_offset(token, dim // 32, PART, L)).to(tl.float16, bitcast=True)
        values = (((2 * codes + 1).to(tl.float32) / (1 << BITS) - 1.0) * scales).to(tl.float16)
    return values


@triton.jit
def _write_tokens(kv_tile, token, real, x, PART: tl.constexpr, L: tl.constexpr):
    """x: float32 [T, 1, dim_block], zero past the head. kv_tile, token and the mask `real`: [T, 1, 1]."""
    BITS: tl.constexpr = L.bits[PART]
    CHUNKS: tl.constexpr = L.dim_block // 16
    chunk, field = tl.arange(0, CHUNKS)[None, :, None], tl.arange(0, 16)[None, None, :]
    cells = kv_tile + _code_offset(token, chunk, PART, L)
    # Attention multiplies a tile's stale tokens by zero, so a NaN here would spoil whoever gets the page next.
    if BITS == 16:
        halves = to_half(tl.reshape(tl.where(x == x, x, 0.0), (x.shape[0], CHUNKS, 16)))
        tl.store(cells + field * (64 * L.groups), halves.to(tl.int16, bitcast=True), real & (chunk < 2 * L.groups))
    else:
        groups = tl.reshape(hadamard(x, 32), (x.shape[0], CHUNKS // 2, 32))
        groups = tl.where(groups == groups, groups, 0.0)
        largest = tl.max(tl.abs(groups), 2, keep_dims=True)
        group = tl.arange(0, CHUNKS // 2)[None, :, None]
        scales = to_half(largest).to(tl.int16, bitcast=True)
        tl.store(kv_tile + _scale_offset(token, group, PART, L), scales, real & (group < L.groups))
        levels = (groups / tl.maximum(largest, 1e-10) + 1.0) * (1 << (BITS - 1))
        codes = tl.minimum(tl.maximum(levels, 0.0), (1 << BITS) - 1.0).to(tl.int32)
        codes = tl.reshape(codes, (x.shape[0], CHUNKS, 16))
        for plane in tl.static_range(BITS):
            # A code's place in this plane's word, plus 8 so that one reaching in from the plane below is not negative.
            # Clamped, the codes of other planes fall off one end or the other.
            place = tl.minimum(tl.maximum(field * BITS - 16 * plane + 8, 0), 24)
            word = tl.sum((codes << place) >> 8, 2, keep_dims=True)
            tl.store(cells + plane * (64 * L.groups), word.to(tl.int16), real & (chunk < 2 * L.groups))


@triton.constexpr_function
def _window(head_dim, dim_block):
    """Columns that hold a head and start on a Hadamard block, wherever the head lies."""
    return 128 if 128 % head_dim == 0 else 2 * max(128, dim_block)


@triton.jit
def load_head(sums, INDEX: tl.constexpr, source, head, L: tl.constexpr):
    """float32 [T, dim_block], zero past the head. source: the splits, the rows, and these rows [T, 1]."""
    splits, rows, row = source
    start, dim = head * L.head_dim, tl.arange(0, L.dim_block)[None, :]
    if len(sums.accumulators[INDEX].scales) > 0 and L.head_dim % 128 != 0:
        WINDOW: tl.constexpr = _window(L.head_dim, L.dim_block)
        blocks = finish(sums, INDEX, splits, rows, row, start // 128 * 128 + tl.arange(0, WINDOW)[None, :])
        x = tl.gather(blocks, (start % 128 + dim) % WINDOW + tl.zeros_like(row), 1)
    else:
        x = finish(sums, INDEX, splits, rows, row, start + dim)
    return tl.where(dim < L.head_dim, x, 0.0)


@triton.jit
def _normed(x, norm, eps, head, L: tl.constexpr):
    """Applies the head's norm, if any, and puts the dimensions that turn together in `Rotary`'s order."""
    if norm is not None:
        dim = tl.arange(0, L.dim_block)[None, :]
        weight = tl.load(norm + head * L.head_dim + dim, dim < L.head_dim, other=0.0)
        if L.centred:
            x = tl.where(dim < L.head_dim, x - tl.sum(x, 1, keep_dims=True) / L.head_dim, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / L.head_dim + eps) * weight
    HALF: tl.constexpr = L.head_dim // 2
    if L.halved < HALF:
        place = tl.arange(0, L.dim_block)[None, :]
        pair, side = place % HALF, place // HALF
        source = tl.where(pair < L.halved, pair + side * L.halved, 2 * pair + side)
        x = tl.gather(x, tl.broadcast_to(tl.where(side < 2, source, place), x.shape), 1)
    return x


@triton.jit
def _positioned(x, position, cos, sin, L: tl.constexpr):
    HALF: tl.constexpr = L.head_dim // 2
    angle = position * HALF + tl.arange(0, L.dim_block)[None, :] % HALF
    return turned(x, tl.load(cos + angle), tl.load(sin + angle), L)


@triton.jit
def store_queries(
    out, places, projected, head, kv_head, position, cos, sin, gains, norm, eps, key_means, sinks, L: tl.constexpr
):
    """Stores T queries from `load_head`, with their coefficients and sinks. Either the row or the head may vary.
    out: float16 [entries, 32 * groups], scaled and rotated to match quantized keys. places: the entries and a mask,
    each [T, 1]. A spare query must be masked even if it repeats another, as the compiler may round the two apart."""
    entry, real = places
    queries = _positioned(_normed(projected, norm, eps, head, L), position, cos, sin, L)
    if gains is not None:
        queries *= tl.load(gains + position)
    if len(sinks) > 0:
        sink = tl.load(sinks[0].logits + head + tl.zeros_like(entry))
        if L.bits[KEY] < 16:
            sink -= sinks[0].scale * omitted_score(queries, cos, key_means[0], kv_head, L)
        tl.store(sinks[0].shifted + entry, sink, real)
    if L.bits[KEY] < 16:
        store_coefficients(queries, entry, real, key_means[0], kv_head, L)
        queries = hadamard(queries * key_scale_of(key_means[0], kv_head, L), 32)
    dim = tl.arange(0, L.dim_block)[None, :]
    tl.store(out + entry * (32 * L.groups) + dim, to_half(queries), real & (dim < 32 * L.groups))


@triton.jit
def load_keys(qkv, source, kv_head, position, cos, sin, norm, eps, key_means, L: tl.constexpr):
    """float32 [T, dim_block], ready for `write_head`."""
    keys = _normed(load_head(qkv, 1, source, kv_head, L), norm, eps, kv_head, L)
    if L.bits[KEY] < 16:
        keys = calibrated(keys, position, key_means[0], kv_head, L)
    return _positioned(keys, position, cos, sin, L)


@triton.jit
def load_values(qkv, source, kv_head, L: tl.constexpr):
    """Likewise. They come from the product's last matrix, which may be the keys'."""
    values = load_head(qkv, len(qkv.accumulators) - 1, source, kv_head, L)
    if L.value_eps > 0:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / L.head_dim + L.value_eps)
    return values


@triton.jit
def tile_of_slot(cache, slot, kv_head, L: tl.constexpr):
    return cache + ((slot // 32).to(tl.int64) * L.kv_heads + kv_head) * L.size


@triton.jit
def write_head(kv_tile, slot, real, x, PART: tl.constexpr, L: tl.constexpr):
    """kv_tile, slot and the mask `real`: [T, 1]."""
    _write_tokens(kv_tile[:, :, None], slot[:, :, None] % 32, real[:, :, None], x[:, None, :], PART, L)


@triton.jit
def copy_tokens(kv_tile, copy, count, PART: tl.constexpr, L: tl.constexpr):
    """Copies a KV tile's first `count` tokens. The others are not read, and are zero in the copy."""
    token, chunk = tl.arange(0, 32)[None, None, :], tl.arange(0, L.dim_block // 16)[None, :, None]
    plane = tl.arange(0, _plane_block(L.bits[PART]))[:, None, None]
    cells = _code_offset(token, chunk, PART, L) + plane * (64 * L.groups)
    inside = plane < L.bits[PART]
    if L.bits[PART] < 16:  # a spare plane takes the scales
        cells = tl.where(inside, cells, _scale_offset(token, chunk // 2, PART, L))
        inside |= plane == L.bits[PART]
    inside &= chunk < 2 * L.groups
    tl.store(copy + cells, tl.load(kv_tile + cells, inside & (token < count), other=0), inside)


@triton.constexpr_function
def _plane_block(bits):
    return min(1 << bits.bit_length(), 16)


@triton.jit(do_not_specialize=["positions", "slots", "splits", "rows", "bounds", "prompts"])
def append_tokens(
    cache,
    qkv,
    q_out,
    positions,
    slots,
    splits,
    rows,
    bounds,
    prompts,
    cos,
    sin,
    gains,
    q_norm,
    k_norm,
    eps,
    key_means,
    sinks,
    L: tl.constexpr,
    T: tl.constexpr,
):
    """Finishes the product `qkv`, positions q and k, and stores k and v. q_out: [rows, heads] of `store_queries`.
    With `prompts`, the rows past the last of `bounds` are left out.
    Grid: blocks of T tokens; the heads of q, k and v, or only of q if `qkv` has nothing else."""
    HEADS: tl.constexpr = L.kv_heads * L.queries
    filled = tl.load(bounds + prompts, prompts > 0, other=rows)
    if tl.program_id(0) * T < filled:
        row = tl.program_id(0) * T + tl.arange(0, T)[:, None]
        real, row = row < filled, tl.minimum(row, filled - 1)
        head, source = tl.program_id(1), (splits, rows, row)
        position, slot = tl.load(positions + row), tl.load(slots + row)
        if head < HEADS:
            places, owner = (row.to(tl.int64) * HEADS + head, real), head // L.queries
            q = load_head(qkv, 0, source, head, L)
            store_queries(q_out, places, q, head, owner, position, cos, sin, gains, q_norm, eps, key_means, sinks, L)
        elif len(qkv.accumulators) > 1:
            if head < HEADS + L.kv_heads:
                head -= HEADS
                keys = load_keys(qkv, source, head, position, cos, sin, k_norm, eps, key_means, L)
                write_head(tile_of_slot(cache, slot, head, L), slot, real, keys, KEY, L)
            else:
                head -= HEADS + L.kv_heads
                write_head(tile_of_slot(cache, slot, head, L), slot, real, load_values(qkv, source, head, L), VALUE, L)


@triton.jit(do_not_specialize=["table", "first_tile", "first_head"])
def gather_kv_tiles(cache, table, keys, values, first_tile, first_head, key_means, L: tl.constexpr):
    """keys and values: float16 [32 * tiles, heads, 32 * groups]. Keys get their means back, but stay scaled and
    rotated to match the queries. Grid: KV tiles, and those KV heads."""
    index, kv_head = first_tile + tl.program_id(0), first_head + tl.program_id(1)
    kv_tile = cache + tile_index(tl.load(table + index // L.page_tiles), index, kv_head, L) * L.size
    token, dim = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, L.dim_block)[None, :]
    offsets = (token * tl.num_programs(1) + tl.program_id(1)) * (32 * L.groups) + dim
    whole = read_kv_tile(kv_tile, dim, KEY, L)
    if L.bits[KEY] < 16:
        whole = to_half(whole + hadamard(tile_means(index, key_means[0], kv_head, L), 32))
    tl.store(keys + offsets, whole, dim < 32 * L.groups)
    plain = read_kv_tile(kv_tile, dim, VALUE, L)
    if L.bits[VALUE] < 16:
        plain = to_half(hadamard(plain.to(tl.float32), 32))
    tl.store(values + offsets, plain, dim < 32 * L.groups)
