"""Prepares heads for attention: the norm, the `KeyCalibration` and the position, and then the write to the cache."""

from dataclasses import dataclass
from typing import NamedTuple

from kodkod.kernels.cpu.attention.layout import Side
from kodkod.kernels.cpu.jit.arithmetic import fold, hadamard, inverse_root, real
from kodkod.kernels.cpu.jit.code import F32, I32, I64, Code, Value
from kodkod.kernels.ops.attention import GROUP, KV_TILE, WAVE_GAIN

APPENDED = 16
"""Tokens that one task appends."""


@dataclass(frozen=True)
class AttentionShape:
    """What the attention kernels are compiled for."""

    head_dim: int
    queries: int  # of each KV head
    keys: Side
    values: Side
    normed: bool
    order: tuple[int, ...] = ()  # see `AttentionSpec.order`
    softcap: float = 0.0
    gains: bool = False  # see `Rotary.query_gains`
    sinks: bool = False
    value_eps: float | None = None
    centred: bool = False

    @property
    def dim(self) -> int:
        return self.keys.groups * GROUP

    @property
    def tile_bytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    @property
    def calibrated(self) -> bool:
        return self.keys.bits < 16


class CacheArguments(NamedTuple):
    """The arguments that stay the same from step to step. A kernel is given the address of these words."""

    cache: Value  # [KV tiles, kv_heads, tile_bytes]
    kv_heads: Value
    page_tiles: Value
    window: Value
    scale: Value
    cos: Value
    sin: Value
    gains: Value
    query_norm: Value
    key_norm: Value
    eps: Value
    waves: Value
    key_mean: Value
    first: Value
    key_scale: Value
    terms: Value
    term_count: Value
    sinks: Value

    @classmethod
    def at(cls, c: Code, address: Value) -> "CacheArguments":
        return cls(*(c.load(address + 8 * index, I64) for index in range(len(cls._fields))))

    def kv_tile(self, shape: AttentionShape, index: Value, head: Value) -> Value:
        return self.cache + (index * self.kv_heads + head) * shape.tile_bytes


Halves = tuple[Value, Value]
"""A head in two halves. Lane i of the first turns with lane i of the second."""


def _halves(c: Code, shape: AttentionShape, table: Value, head: Value) -> Halves:
    first, half = table + head * (4 * shape.head_dim), shape.head_dim // 2
    return c.load(first, F32, half), c.load(first + 4 * half, F32, half)


def _normed(c: Code, shape: AttentionShape, layer: CacheArguments, row: Value, weights: Value, head: Value) -> Halves:
    a, b = _halves(c, shape, row, head)
    if shape.normed:
        if shape.centred:
            mean = fold(a + b) * (1 / shape.head_dim)
            a, b = a - mean, b - mean
        factor = inverse_root(c, fold(a * a + b * b) * (1 / shape.head_dim) + real(layer.eps))
        first, second = _halves(c, shape, weights, head)
        a, b = a * factor * first, b * factor * second
    if order := list(shape.order):
        return a.pick(order[: len(a)], b), a.pick(order[len(a) :], b)
    return a, b


def _value(c: Code, shape: AttentionShape, row: Value, head: Value) -> Halves:
    a, b = _halves(c, shape, row, head)
    if shape.value_eps is None:
        return a, b
    factor = inverse_root(c, fold(a * a + b * b) * (1 / shape.head_dim) + shape.value_eps)
    return a * factor, b * factor


def _turned(c: Code, layer: CacheArguments, x: Halves, position: Value) -> Halves:
    a, b = x
    cos, sin = (c.load(table + position * (4 * len(a)), F32, len(a)) for table in (layer.cos, layer.sin))
    return a * cos - b * sin, b * cos + a * sin


def _put(c: Code, shape: AttentionShape, place: Value, x: Halves) -> None:
    """Stores a head, padded with zeros to whole groups."""
    if shape.dim > shape.head_dim:
        c.store(place + 4 * (shape.dim - GROUP), c.constant(0.0, F32, GROUP))
    c.store(place, x[0])
    c.store(place + 2 * shape.head_dim, x[1])


def _key_scale(c: Code, shape: AttentionShape, layer: CacheArguments, kv_head: Value) -> Value:
    return c.load(layer.key_scale + kv_head * (2 * shape.head_dim), F32, shape.head_dim // 2)


def append(
    c: Code,
    task: Value,
    constants: Value,
    rows: Value,
    positions: Value,
    slots: Value,
    k: Value,
    k_pitch: Value,
    v: Value,
    v_pitch: Value,
    *,
    shape: AttentionShape,
) -> None:
    layer, padded = CacheArguments.at(c, constants), c.stack(8 * shape.dim)
    head, first = task % layer.kv_heads, task // layer.kv_heads * APPENDED
    for row in c.range(first, (first + APPENDED).min(rows)):
        position, slot = (c.load(table + row * 4, I32).to(I64) for table in (positions, slots))
        key = _normed(c, shape, layer, k + row * k_pitch, layer.key_norm, head)
        if shape.calibrated:
            key_mean = _halves(c, shape, layer.key_mean.unless(position.equals(0), layer.first), head)
            scale = _key_scale(c, shape, layer, head)
            key = (key[0] - key_mean[0]) / scale, (key[1] - key_mean[1]) / scale
        _put(c, shape, padded, _turned(c, layer, key, position))
        _put(c, shape, padded + 4 * shape.dim, _value(c, shape, v + row * v_pitch, head))
        kv_tile, token = layer.kv_tile(shape, slot // KV_TILE, head), slot % KV_TILE
        for group in c.range(0, shape.keys.groups):
            own = padded + group * (4 * GROUP)
            shape.keys.store_key(c, kv_tile, token, group, c.load(own, F32, GROUP))
            value = c.load(own + 4 * shape.dim, F32, GROUP)
            shape.values.store_value(c, kv_tile + shape.keys.nbytes, token, group, value)


def prepare_query(
    c: Code,
    shape: AttentionShape,
    layer: CacheArguments,
    row: Value,
    position: Value,
    head: Value,
    out: Value,
    sink: Value,
) -> None:
    """Writes what a decoded key is to be multiplied by: `dim` values, and if keys are calibrated, the coefficients of
    each term's two waves. Any sink goes to `sink`, less the constant that `Rotary.waves` leaves out of the scores."""
    query = _turned(c, layer, _normed(c, shape, layer, row, layer.query_norm, head), position)
    gain = real(layer.scale) * c.load(layer.gains + position * 4, F32) if shape.gains else real(layer.scale)
    a, b = (half * gain for half in query)
    kv_head, pairs = head // shape.queries, shape.head_dim // 2
    if shape.sinks:
        logit = c.load(layer.sinks + head * 4, F32)
        if shape.calibrated:
            u, w = _halves(c, shape, layer.key_mean, kv_head)
            logit -= fold((a * u + b * w) * c.load(layer.cos, F32, pairs))
        c.store(sink, logit)
    if not shape.calibrated:
        return _put(c, shape, out, (a, b))
    scale = _key_scale(c, shape, layer, kv_head)
    _put(c, shape, out, (a * scale, b * scale))
    for at in c.range(out, out + 4 * shape.dim, 4 * GROUP):
        c.store(at, hadamard(c, c.load(at, F32, GROUP)))
    # The coefficients of every row of the waves, and zeros for the rows that are only padding.
    (u, w), first = _halves(c, shape, layer.key_mean, kv_head), _halves(c, shape, layer.first, kv_head)
    every, zero = c.stack(8 * (pairs + 2)), c.constant(0.0, F32)
    c.store(every, fold(a * (first[0] - u) + b * (first[1] - w)))
    c.store(every + 4, zero)
    c.store(every + 8, (a * u + b * w).pick([lane // 2 + lane % 2 * pairs for lane in range(2 * pairs)], b * u - a * w))
    c.store(every + 8 * (pairs + 1), zero.spread(2))
    for term in c.range(0, layer.term_count):
        index = term_row(c, layer, kv_head, term).min(pairs + 1)
        c.store(out + 4 * shape.dim + term * 8, c.load(every + index * 8, F32, 2) * (1 / WAVE_GAIN))


def term_row(c: Code, layer: CacheArguments, kv_head: Value, term: Value) -> Value:
    return c.load(layer.terms + (kv_head * layer.term_count + term) * 4, I32).to(I64)
