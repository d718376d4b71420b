"""A `KeyCalibration` in the Triton kernels.

With a rotary pair as a complex number, a key mean c adds Re(conj(q) c e^(i angle)) to the score of a query q. That is
the cosine and sine of the key's angle, a *wave*, times two *coefficients* that depend on the query alone. So decoding
gives the means back with one more small product, and never forms a whole key.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kodkod.kernels.gpu.fusion.primitives import to_half
from kodkod.kernels.ops.attention import WAVE_GAIN

_GAIN = tl.constexpr(WAVE_GAIN)


class KeyMeans(NamedTuple):
    """A `KeyCalibration` and `Rotary.waves`. Kernels take a tuple of one, or of none for FP16 keys."""

    key_mean: Tensor
    first: Tensor
    scale: Tensor
    terms: Tensor
    waves: Tensor
    coefficients: Tensor  # float16 [rows, heads, terms, 2], of this step's queries


@triton.jit
def turned(x, cos, sin, L: tl.constexpr):
    """Rotates x, float32 [T, dim_block] and zero past the head. cos and sin cover both dimensions of each pair."""
    HALF: tl.constexpr = L.head_dim // 2
    dim = tl.arange(0, L.dim_block)[None, :]
    partner = tl.where(dim < L.head_dim, (dim + HALF) % L.head_dim, dim)
    other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
    return x * cos + tl.where(dim < HALF, -other, other) * sin


@triton.jit
def _head_of(table, kv_head, L: tl.constexpr):
    dim = tl.arange(0, L.dim_block)[None, :]
    return tl.load(table + kv_head * L.head_dim + dim, dim < L.head_dim, other=0.0)


@triton.jit
def key_scale_of(key_means, kv_head, L: tl.constexpr):
    HALF: tl.constexpr = L.head_dim // 2
    return tl.load(key_means.scale + kv_head * HALF + tl.arange(0, L.dim_block)[None, :] % HALF)


@triton.jit
def calibrated(keys, position, key_means, kv_head, L: tl.constexpr):
    """Applies the calibration to keys, float32 [T, dim_block] and not yet turned. position: [T, 1]."""
    key_mean = tl.where(position == 0, _head_of(key_means.first, kv_head, L), _head_of(key_means.key_mean, kv_head, L))
    return (keys - key_mean) / key_scale_of(key_means, kv_head, L)


@triton.jit
def _mean_parts(key_means, kv_head, L: tl.constexpr):
    """The real and imaginary parts of each dimension's pair."""
    HALF: tl.constexpr = L.head_dim // 2
    real = key_means.key_mean + kv_head * L.head_dim + tl.arange(0, L.dim_block)[None, :] % HALF
    return tl.load(real), tl.load(real + HALF)


@triton.jit
def store_coefficients(queries, entry, wanted, key_means, kv_head, L: tl.constexpr):
    """queries: float32 [T, dim_block], turned. entry [T, 1]: their index among the rows and heads, if `wanted`."""
    HALF: tl.constexpr = L.head_dim // 2
    real, imaginary = _mean_parts(key_means, kv_head, L)
    every_pair = turned(queries, real, -imaginary, L)
    index = tl.arange(0, 2 * L.term_block)[None, :]
    pair = tl.load(key_means.terms + kv_head * L.terms + index // 2, index < 2 * L.terms, other=0) - 1
    dim = tl.minimum(tl.maximum(pair, 0), HALF - 1) + index % 2 * HALF  # rows past the last pair have no waves
    chosen = tl.gather(every_pair, dim + tl.zeros(entry.shape, tl.int32), 1)
    apart = _head_of(key_means.first, kv_head, L) - _head_of(key_means.key_mean, kv_head, L)
    coefficients = to_half(tl.where(pair < 0, tl.sum(queries * apart, 1, keep_dims=True), chosen) / _GAIN)
    tl.store(key_means.coefficients + entry * (2 * L.terms) + index, coefficients, wanted & (index < 2 * L.terms))


@triton.jit
def omitted_score(queries, cos, key_means, kv_head, L: tl.constexpr):
    """The constant that `Rotary.waves` leaves out of each query's unscaled scores: [T, 1]."""
    at_start = tl.load(cos + tl.arange(0, L.dim_block)[None, :] % (L.head_dim // 2))
    return tl.sum(queries * _head_of(key_means.key_mean, kv_head, L) * at_start, 1, keep_dims=True)


@triton.jit
def tile_means(index, key_means, kv_head, L: tl.constexpr):
    """What the stored keys of a sequence's KV tile `index` lack, but for a constant: float32 [32, dim_block]."""
    HALF: tl.constexpr = L.head_dim // 2
    dim = tl.arange(0, L.dim_block)[None, :]
    at_start = key_means.waves + 2 * (index * (32 * L.wave_rows) + tl.arange(0, 32)[:, None])
    wave = at_start + 2 * 32 * (1 + dim % HALF)
    key_mean, parts = _head_of(key_means.key_mean, kv_head, L), _mean_parts(key_means, kv_head, L)
    ahead = tl.where(dim < HALF, -parts[1], tl.where(dim < L.head_dim, parts[0], 0.0))  # the key mean times i
    apart = _head_of(key_means.first, kv_head, L) - key_mean
    lack = key_mean * tl.load(wave) + ahead * tl.load(wave + 1) + apart * tl.load(at_start)
    return lack * (1.0 / (_GAIN * key_scale_of(key_means, kv_head, L)))
