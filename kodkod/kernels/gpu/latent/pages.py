"""The latent cache as the Triton backends store it, and how tokens get in and out.

The cache is float16 [slots / 32][tile]. A tile has three parts, each with its 32 tokens in order:

    latents      [token][group][32 FP16 values, or `bits` 32-bit words of codes]
    rotary keys  [token][stored_rotary]
    scales       [token][group]            if quantized
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kodkod.kernels.gpu.fusion.operands import emit, finish
from kodkod.kernels.gpu.fusion.primitives import hadamard, to_half
from kodkod.kernels.gpu.portable.prefill import side_by_side
from kodkod.kernels.ops.attention import GROUP, KV_TILE
from kodkod.kernels.ops.latent import LatentSpec


class LatentLayout(NamedTuple):
    """A kernel's constants, named as in `LatentSpec`. Offsets in a tile count 16-bit words."""

    heads: int
    rank: int
    query_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    bits: int
    stored_rank: int
    stored_rotary: int
    warps: int
    rank_block: int  # 64 for each warp
    rotary_block: int  # at least 16 for each
    page_tiles: int
    keys: int
    scales: int
    size: int

    @classmethod
    def of(cls, spec: LatentSpec) -> "LatentLayout":
        keys = KV_TILE * spec.stored_rank // GROUP * 2 * spec.bits
        return cls(
            **{name: getattr(spec, name) for name in cls._fields[: cls._fields.index("rank_block")]},
            rank_block=64 * spec.warps,
            rotary_block=max(triton.next_power_of_2(spec.stored_rotary), 16 * spec.warps),
            page_tiles=spec.page_size // KV_TILE,
            keys=keys,
            scales=keys + KV_TILE * spec.stored_rotary,
            size=spec.page_bytes * KV_TILE // spec.page_size // 2,
        )


@triton.constexpr_function
def covering(columns):
    """A width of at least `columns` that holds whole Hadamard blocks."""
    return max(128, 1 << (columns - 1).bit_length())


@triton.jit
def turned(window, first, position, cos, sin, L: tl.constexpr):
    """Positions the rotary part that begins at column `first` of window, float32 [T, any]. Its pairs come out as two
    halves, followed by zeros. position: [T, 1]."""
    HALF: tl.constexpr = L.rotary_dim // 2
    dim = tl.arange(0, L.rotary_block)[None, :] + tl.zeros_like(position)
    pair, side = dim % HALF, dim // HALF % 2
    if L.interleaved:
        own, partner = 2 * pair + side, 2 * pair + 1 - side
    else:
        own, partner = pair + side * HALF, pair + (1 - side) * HALF
    other = tl.gather(window, first + partner, 1) * tl.load(sin + position * HALF + pair) * (2 * side - 1)
    x = tl.fma(tl.gather(window, first + own, 1), tl.load(cos + position * HALF + pair), other)
    return tl.where(dim < L.rotary_dim, x, 0.0)


@triton.jit
def _normed(entry, INDEX: tl.constexpr, source, weight, eps, WIDTH: tl.constexpr):
    """The RMSNorm of a matrix's first WIDTH outputs: float32 [1, covering], zero past them."""
    splits, rows, row = source
    n = tl.arange(0, covering(WIDTH))[None, :]
    x = tl.where(n < WIDTH, finish(entry, INDEX, splits, rows, row, n), 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * tl.load(weight + n, n < WIDTH, other=0.0)


@triton.jit
def _write_latent(tile, token, x, L: tl.constexpr):
    """Attention multiplies a tile's stale tokens by zero, so a NaN here would spoil whoever gets the page next."""
    GROUPS: tl.constexpr = L.stored_rank // 32
    BITS: tl.constexpr = L.bits
    if L.bits < 16:
        x = hadamard(x, 32)
    x = tl.reshape(tl.where(x == x, x, 0.0), (x.numel // 32, 32))
    group, field = tl.arange(0, x.shape[0])[:, None], tl.arange(0, 32)[None, :]
    record, real = token * GROUPS + group, group < GROUPS
    if L.bits == 16:
        tl.store(tile + 32 * record + field, to_half(x), real)
    else:
        largest = tl.max(tl.abs(x), 1, keep_dims=True)
        tl.store(tile + L.scales + record, to_half(largest), real)
        levels = (x / tl.maximum(largest, 1e-10) + 1.0) * (1 << (L.bits - 1))
        codes = tl.minimum(tl.maximum(levels, 0.0), (1 << L.bits) - 1.0).to(tl.int32)
        for word in tl.static_range(BITS):
            place = field * L.bits - 32 * word
            moved = codes << tl.minimum(tl.maximum(place, 0), 31) >> tl.minimum(tl.maximum(-place, 0), 31)
            packed = tl.sum(tl.where(place < 32, moved, 0), 1, keep_dims=True)
            tl.store(tile.to(tl.pointer_type(tl.int32)) + record * L.bits + word, packed, real)


@triton.jit(do_not_specialize=["positions", "slots", "splits", "rows"])
def append_latents(
    cache, entry, splits, rows, positions, slots, cos, sin, norm, eps, query_norm, query_eps, inputs, L: tl.constexpr
):
    """Finishes the product `entry`. Stores each row's latent and rotary key, and with a `query_norm`, emits the
    queries' normed bottleneck to `inputs`. Grid: rows; those two or three jobs."""
    row, job = tl.program_id(0) + tl.zeros((1, 1), tl.int32), tl.program_id(1)
    slot, source = tl.load(slots + tl.program_id(0)), (splits, rows, row)
    tile, token = cache + (slot // 32).to(tl.int64) * L.size, slot % 32
    if job == 0:
        _write_latent(tile, token, _normed(entry, 1, source, norm, eps, L.rank), L)
    elif job == 1:
        n = L.rank // 128 * 128 + tl.arange(0, covering(L.rank % 128 + L.rotary_dim))[None, :]
        key = turned(finish(entry, 1, splits, rows, row, n), L.rank % 128, tl.load(positions + row), cos, sin, L)
        dim = tl.arange(0, L.rotary_block)[None, :]
        cells = tile + L.keys + token * L.stored_rotary + dim
        tl.store(cells, to_half(tl.where(key == key, key, 0.0)), dim < L.stored_rotary)
    elif query_norm is not None:
        emit(inputs, _normed(entry, 0, source, query_norm, query_eps, L.query_rank), L.query_rank, row, 0)


@triton.jit
def fetch_tokens(cache, table, first, TOKENS: tl.constexpr, L: tl.constexpr):
    """Loads tokens of one tile, from position `first` of a sequence. Returns their rotary keys, float16
    [TOKENS, rotary_block], and what `unpacked` needs."""
    GROUPS: tl.constexpr = L.stored_rank // 32
    BITS: tl.constexpr = L.bits
    page = tl.load(table + first // 32 // L.page_tiles).to(tl.int64)
    tile = cache + (page * L.page_tiles + first // 32 % L.page_tiles) * L.size
    token = first % 32 + tl.arange(0, TOKENS)[:, None]
    if L.bits == 16:
        dim = tl.arange(0, L.rank_block)[None, :]
        latents = (tl.load(tile + token * L.stored_rank + dim, dim < L.stored_rank, other=0.0),)
    else:
        record = token * GROUPS + tl.minimum(tl.arange(0, L.rank_block // 32), GROUPS - 1)[None, :]
        latents = (tl.load(tile + L.scales + record),)
        for word in tl.static_range(BITS):
            latents += (tl.load(tile.to(tl.pointer_type(tl.int32)) + record * L.bits + word),)
    turning = tl.arange(0, L.rotary_block)[None, :]
    keys = tl.load(tile + L.keys + token * L.stored_rotary + turning, turning < L.stored_rotary, other=0.0)
    return keys, latents


@triton.jit
def _level(words, FIELD: tl.constexpr, BITS: tl.constexpr):
    """3 plus a code's value at a scale of 1. The code is the top of this float32's mantissa, so nothing converts."""
    WORD: tl.constexpr = 1 + FIELD * BITS // 32
    OFFSET: tl.constexpr = FIELD * BITS % 32
    PLACE: tl.constexpr = 23 - BITS
    low = words[WORD].to(tl.uint32, bitcast=True)
    code = low >> OFFSET - PLACE if OFFSET >= PLACE else low << PLACE - OFFSET
    if OFFSET + BITS > 32:
        code |= words[WORD + 1].to(tl.uint32, bitcast=True) << PLACE + 32 - OFFSET
    return (code & ((1 << BITS) - 1 << PLACE) | 0x40000000 + (1 << PLACE - 1)).to(tl.float32, bitcast=True)


@triton.jit
def unpacked(latents, L: tl.constexpr):
    """float16 [tokens, rank_block], still rotated if quantized. Any columns past `stored_rank` are finite."""
    x = latents[0]
    if L.bits < 16:
        scale, values = x.to(tl.float32), ()
        for field in tl.static_range(32):
            values += (tl.fma(_level(latents, field, L.bits), scale, -3.0 * scale).to(tl.float16),)
        x = tl.reshape(side_by_side(values), (x.shape[0], L.rank_block))
    return x


@triton.jit(do_not_specialize=["table"])
def gather_latents(cache, table, out, L: tl.constexpr):
    """out: float16 [tokens, stored_rank + stored_rotary], still rotated if quantized. Grid: every 16 tokens."""
    keys, latents = fetch_tokens(cache, table, 16 * tl.program_id(0), 16, L)
    out += (16 * tl.program_id(0).to(tl.int64) + tl.arange(0, 16)[:, None]) * (L.stored_rank + L.stored_rotary)
    dim, turning = tl.arange(0, L.rank_block)[None, :], tl.arange(0, L.rotary_block)[None, :]
    tl.store(out + dim, unpacked(latents, L), dim < L.stored_rank)
    tl.store(out + L.stored_rank + turning, keys, turning < L.stored_rotary)
