"""Paged attention in PyTorch, and the definition of the quantized cache.

Each 32 values of a head are rotated by a Hadamard matrix, which spreads outliers, and share an FP16 scale `a`, their
largest magnitude. A b-bit code c stands for a * ((2c + 1) / 2^b - 1). Groups never span tokens. Keys first
go through their `KeyCalibration`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.kernels.ops.attention import GROUP, AttentionSpec, Cache, HeadNorms, KeyCalibration, PagedStep, Rotary
from kodkod.kernels.ops.bits import pack, unpack
from kodkod.kernels.ops.projection import rms_norm, widen
from kodkod.kernels.reference.hadamard import hadamard
from kodkod.kernels.reference.linear import saturate
from kodkod.kernels.reference.sdpa import attend_span, first_visible


def encode(x: Tensor, bits: int) -> Tensor:
    """[..., dim] -> int16 records: FP16 values, or the packed codes followed by the scales."""
    if bits == 16:
        return saturate(x, torch.float16).view(torch.int16)
    groups = torch.unflatten(hadamard(x, GROUP), -1, (-1, GROUP))
    largest = groups.abs().amax(-1)
    scales = saturate(largest, torch.float16)
    codes = (groups / largest[..., None].clamp(min=1e-10) + 1) * (1 << (bits - 1))
    codes = codes.floor_().clamp_(0, (1 << bits) - 1).int()
    return torch.cat([pack(codes.flatten(-2), bits).view(torch.int16), scales.view(torch.int16)], -1)


def decode(records: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The values that `records` hold. Quantized ones are still rotated."""
    if bits == 16:
        return records.view(torch.float16).to(dtype)
    groups = records.shape[-1] // (2 * bits + 1)
    words = records[..., :-groups].flatten().clone().view(torch.int32)
    codes = unpack(words, bits, dim=0).view(*records.shape[:-1], groups, GROUP)
    levels = codes.to(dtype).mul_(2.0 ** (1 - bits)).add_(2.0**-bits - 1)
    return levels.mul_(records[..., -groups:, None].view(torch.float16)).flatten(-2)


def _attend_pages(
    spec: AttentionSpec, q: Tensor, held: list[Tensor], sinks: Tensor | None, table: Tensor, length: int
) -> Tensor:
    tokens = torch.arange(first_visible(spec, len(q), length), length, device=q.device)
    return attend_tokens(spec, q, held, sinks, table, tokens)


def attend_tokens(
    spec: AttentionSpec, q: Tensor, held: list[Tensor], sinks: Tensor | None, table: Tensor, tokens: Tensor
) -> Tensor:
    """held: the records of keys and of values, and if keys are quantized, the rotary tables and the calibration."""
    slots = table[tokens // spec.page_size] * spec.page_size + tokens % spec.page_size
    keys = decode(held[0].index_select(0, slots), spec.key_bits, q.dtype)
    if spec.key_bits < 16:
        keys = _restored(hadamard(keys, GROUP), tokens, Rotary(*held[2:4]), KeyCalibration(*held[4:]))
    return attend_span(spec, q, keys, decode(held[1].index_select(0, slots), spec.value_bits, q.dtype), sinks)


def _key_means(calibration: KeyCalibration, positions: Tensor) -> Tensor:
    return torch.where(positions[:, None, None] == 0, calibration.first, calibration.key_mean)


def _restored(stored: Tensor, positions: Tensor, rotary: Rotary, calibration: KeyCalibration) -> Tensor:
    """Undoes the key calibration, in place. stored: [tokens, kv_heads, stored_dim]."""
    key_means = turn(_key_means(calibration, positions).to(stored.dtype), rotary, positions)
    stored[..., : key_means.shape[-1]].mul_(calibration.scale.repeat(1, 2)).add_(key_means)
    return stored


def _attend_decodes(
    q: Tensor,
    held: list[Tensor],
    sinks: Tensor | None,
    tables: Tensor,
    lengths: Tensor,
    scale: float,
    cap: float | None,
    shape: list[int],
) -> Tensor:
    window, key_bits, value_bits, page_size = shape
    heads = q.shape[1], held[0].shape[1]
    spec = AttentionSpec(*heads, q.shape[2], scale, window or None, key_bits, value_bits, page_size, softcap=cap)
    rows = enumerate(lengths.tolist())
    return torch.cat([_attend_pages(spec, q[row : row + 1], held, sinks, tables[row], end) for row, end in rows])


# As an operator, decoding is one opaque step that reads its lengths from a tensor, just as a kernel launch is. That
# lets a recorded step be replayed at other lengths.
_LIBRARY = torch.library.Library("kodkod", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "attend_decodes(Tensor q, Tensor[] held, Tensor? sinks, Tensor tables, Tensor lengths, float scale, float? cap,"
    " int[] shape) -> Tensor"
)
_LIBRARY.impl("attend_decodes", _attend_decodes, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class ReferenceAttention(Cache):
    """One layer's cache, a record for each slot and KV head, and attention over it."""

    def __init__(self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None) -> None:
        super().__init__(spec, rotary, norms)
        self._rotary = rotary
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        spec, empty = self.spec, self._rotary.cos.new_empty(0, dtype=torch.int16)
        slots, groups = pages * spec.page_size, spec.stored_dim // GROUP
        self._keys = self._values = empty  # frees the old pages first
        self._keys, self._values = (
            empty.new_zeros(slots, spec.kv_heads, groups * (2 * bits + (1 if bits < 16 else 0)))
            for bits in (spec.key_bits, spec.value_bits)
        )

    def by_page(self) -> tuple[Tensor, ...]:
        return tuple(x.view(len(x) // self.spec.page_size, -1) for x in (self._keys, self._values))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        assert step.bounds is None
        spec, (k, v) = self.spec, key_and_value_heads(k, v, self.spec, self.norms)
        if self.calibration is not None:
            k = (k - _key_means(self.calibration, step.positions)) / self.calibration.scale.repeat(1, 2)
        self._keys[step.slots] = encode(self._padded(turn(k, self._rotary, step.positions)), spec.key_bits)
        self._values[step.slots] = encode(self._padded(v), spec.value_bits)
        return self.read(q, step)

    def read(self, q: Tensor, step: PagedStep) -> Tensor:
        spec, queries = self.spec, turn_queries(query_heads(q, self.spec, self.norms), self._rotary, step.positions)
        out = self._attend(self._padded(queries), step)
        out = hadamard(out, GROUP) if spec.value_bits < 16 else out  # a sum of rotated values is rotated back once
        return saturate(out[..., : spec.head_dim].flatten(1), q.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, self.spec.stored_dim - self.spec.head_dim))

    @property
    def _held(self) -> list[Tensor]:
        held = [self.owner._keys, self.owner._values]
        return held if self.calibration is None else [*held, self._rotary.cos, self._rotary.sin, *self.calibration]

    def _attend(self, q: Tensor, step: PagedStep) -> Tensor:
        spec, row, held, parts = self.spec, step.decodes, self._held, []
        if row:
            shape = [spec.window or 0, spec.key_bits, spec.value_bits, spec.page_size]
            pages = held, self.sinks, step.tables[:row], step.lengths[:row]
            parts.append(torch.ops.kodkod.attend_decodes(q[:row], *pages, spec.scale, spec.softcap, shape))
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            parts.append(_attend_pages(spec, q[row : row + span.count], held, self.sinks, table, span.length))
            row += span.count
        return torch.cat(parts)


def query_heads(q: Tensor, spec: AttentionSpec, norms: HeadNorms | None) -> Tensor:
    """Turns a projection into widened and normalised heads, [T, heads, head_dim]."""
    q = torch.unflatten(widen(q), 1, (-1, spec.head_dim))
    return _paired(q if norms is None else rms_norm(q, norms.query, norms.eps, spec.centred), spec.halved)


def key_and_value_heads(k: Tensor, v: Tensor, spec: AttentionSpec, norms: HeadNorms | None) -> tuple[Tensor, Tensor]:
    k, v = (torch.unflatten(widen(x), 1, (-1, spec.head_dim)) for x in (k, v))
    if spec.value_eps is not None:
        v = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + spec.value_eps)
    return _paired(k if norms is None else rms_norm(k, norms.key, norms.eps, spec.centred), spec.halved), v


def _paired(x: Tensor, halved: int | None) -> Tensor:
    """Rearranges a head's dimensions into `AttentionSpec.order`."""
    if halved is None:
        return x
    first, second, rest = x.split_with_sizes([halved, halved, x.shape[-1] - 2 * halved], -1)
    return torch.cat([first, rest[..., 0::2], second, rest[..., 1::2]], -1)


def turn_queries(q: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    q = turn(q, rotary, positions)
    return q if rotary.query_gains is None else q * rotary.query_gains.index_select(0, positions)[:, None, None]


def turn(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """Applies the rotary position encoding to x [T, heads, head_dim]."""
    cos, sin = (table.index_select(0, positions)[:, None] for table in (rotary.cos, rotary.sin))
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
