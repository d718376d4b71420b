"""One layer's cache and attention on the Triton backends, which differ only in the decode kernels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD
from kodkod.kernels.choice.trials import AttentionTrial, MakeCache, describe_rows
from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.fusion.runs import Runs
from kodkod.kernels.gpu.portable.decode import merge_splits, portable_decode
from kodkod.kernels.gpu.portable.key_calibration import KeyMeans
from kodkod.kernels.gpu.portable.kv_cache import CacheLayout, Sinks, append_tokens, gather_kv_tiles
from kodkod.kernels.gpu.portable.prefill import PackedPrefill
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import decode as tuned
from kodkod.kernels.gpu.tuned.fused_decode import FusedDecode
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import FEW_TERMS, KV_TILE, AttentionSpec, Cache, HeadNorms, PagedStep, Prefill, Rotary
from kodkod.kernels.ops.costs import MAX_KV_SPLITS
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.reference.sdpa import UNPACKED_BYTES, attend_span, first_visible

_PORTABLE_HEADS = 16
_PORTABLE_SUMS = 8192  # the most that a program holds for a group of rows. More would spill
_APPEND_VALUES = 2048  # that a program takes in a prefill


class Ways(NamedTuple):
    """The candidates that a layer uses."""

    packed: bool = False  # for the prefills that the host names
    fused: tuple[range, ...] = ()  # the sizes of decode step that take one launch


class _Extras(NamedTuple):
    """What a step's queries carry beside them."""

    key_means: tuple[KeyMeans, ...]
    sinks: tuple[Sinks, ...]


class TritonAttention(Cache):
    def __init__(
        self,
        spec: AttentionSpec,
        pages: int,
        rotary: Rotary,
        norms: HeadNorms | None,
        target: Target,
        *,
        tuned: bool,
        ways: Ways | None = None,
    ) -> None:
        """Without `ways`, the target's chooser picks them."""
        assert spec.page_size % KV_TILE == 0
        super().__init__(spec, rotary, norms)
        self._target, self._tuned = target, tuned
        self._layouts = {terms: CacheLayout.of(spec, terms) for terms in (FEW_TERMS, *spec.term_counts)}
        self._angles = rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.query_gains
        self._waves = () if self.calibration is None else (rotary.waves,)
        self._norms = (norms.query.contiguous(), norms.key.contiguous(), norms.eps) if norms else (None, None, 0.0)
        self._trial = AttentionTrial(spec, rotary, self._maker(Ways()))
        self._ways, device = self._choose() if ways is None else ways, rotary.cos.device
        self._packed = PackedPrefill(spec, target, device)
        self._fused = FusedDecode(spec, target, max((rows[-1] for rows in self._ways.fused), default=0), device)
        self.allocate(pages)

    @property
    def reads_bounds(self) -> bool:
        return PackedPrefill.serves(self.spec, self._target)

    def check_bounds(self) -> None:
        if not self._ways.packed:  # or its contest has checked it
            self._trial.prefill(self._maker(Ways(packed=True)))

    def allocate(self, pages: int) -> None:
        self._tiles = self._angles[0].new_empty(0, dtype=torch.int16)  # frees the old pages first
        shape = pages * self._layout.page_tiles, self.spec.kv_heads, self._layout.size
        self._tiles = self._tiles.new_zeros(shape)  # unused tokens must be finite

    def by_page(self) -> tuple[Tensor, ...]:
        return (self._tiles.view(len(self._tiles) // self._layout.page_tiles, -1),)

    @property
    def _cache(self) -> Tensor:
        return self.owner._tiles

    @property
    def _layout(self) -> CacheLayout:
        """The layout for the current calibration. KV tiles are stored alike in all of them."""
        return self._layouts[FEW_TERMS if self.calibration is None else self.calibration.terms.shape[1]]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        return self._ungated((q, k, v)[: self.spec.projected], step)

    def read(self, q: Tensor, step: PagedStep) -> Tensor:
        return self._ungated((q,), step)

    def _ungated(self, qkv: tuple[Tensor, ...], step: PagedStep) -> Tensor:
        if not self.spec.gated:
            return self.unprojected(qkv, step)
        # A gated layer's fused decode would look for gates between these queries.
        return self._in_stages(ProductSource.of(Ready(qkv)), step, Identity()).values()[0]

    def between(self, qkv: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes three launches after the product: append, attend and merge. Fused, it takes one,
        which also applies any gates. Every other step leaves those to torch."""
        if step.only_decodes and self._is_fused(qkv.rows):
            return self._in_one_launch(ProductSource.of(qkv), step, then)
        if self.spec.gated:
            return super().between(qkv, step, then)
        return self._in_stages(ProductSource.of(qkv), step, then)

    def _in_one_launch(self, source: ProductSource, step: PagedStep, then: Projection) -> Product:
        sink = ProjectionSink(then, source.rows, self.spec.heads * self.spec.head_dim, self._cache.device)
        extras = self._extras(source.rows * self._fused.runs(self._layout, step).batch_splits)
        operands, sums = (*self._angles, *self._norms, *extras), (source.sums, source.splits)
        self._fused(self._cache, self._layout, sums, operands, step, sink.input_buffers)
        return sink.product()

    def store(self, qkv: Product, step: PagedStep) -> None:
        self._append(ProductSource.of(qkv), step, self._extras(qkv.rows))  # any gates spoil only the queries

    def _in_stages(self, source: ProductSource, step: PagedStep, then: Projection) -> Product:
        """The queries of `source` have no gates between them."""
        spec, row, rows = self.spec, step.decodes, source.rows
        width, extras = spec.heads * spec.head_dim, self._extras(rows)
        if step.only_decodes:
            sink = ProjectionSink(then, rows, width, self._cache.device)
            self._decode(self._append(source, step, extras), step, extras, sink.input_buffers)
            return sink.product()
        assert step.bounds is None or self.reads_bounds
        queries = self._append(source, step, extras)
        out = (queries.new_empty if step.bounds is None else queries.new_zeros)(rows, spec.heads, spec.head_dim)
        if row:
            self._decode(queries, step, extras, (InputBuffer(out, width),))
        if self._ways.packed or step.bounds is not None:
            self._packed(self._cache, self._layout, queries, *extras, step, out)
            return then.start(out.flatten(1))
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            tokens = slice(row, row + span.count)
            sinks = tuple(each._replace(shifted=each.shifted[tokens]) for each in extras.sinks)
            self._unpacked_prefill(queries[tokens], table, span, extras._replace(sinks=sinks), out[tokens])
            row += span.count
        return then.start(out.flatten(1))

    def _maker(self, ways: Ways) -> MakeCache:
        return partial(TritonAttention, norms=self.norms, target=self._target, tuned=self._tuned, ways=ways)

    def _choose(self) -> Ways:
        target, trial, maker = self._target, self._trial, self._maker
        standard, choose, packed, fused = trial.standard, target.chooser.choose, False, []
        if self.reads_bounds:
            makers = {STANDARD: standard, "packed-prefill": maker(Ways(packed=True))}
            prepares = {name: partial(trial.prefill, make) for name, make in makers.items()}
            packed = choose("prefill attention", trial.shape, prepares, eager=True) != STANDARD
        # A load compiles each range's variants of the kernels, whichever way the other takes. The ways round
        # differently, so one serves all the rows that are to be alike.
        most = target.tuning.direct_rows
        for rows in (range(1, min(ALIKE_ROWS, most) + 1), range(ALIKE_ROWS + 1, most + 1)):
            if self._tuned and rows and FusedDecode.serves(self._layout, rows[-1]):
                makers = {STANDARD: standard, "fused-attention": maker(Ways(fused=(rows,)))}
                prepares = {name: partial(trial.decode, make, rows) for name, make in makers.items()}
                if choose("decode attention", f"{trial.shape}, {describe_rows(rows)}", prepares) != STANDARD:
                    fused.append(rows)
        return Ways(packed, tuple(fused))

    def _is_fused(self, rows: int) -> bool:
        return any(rows in counts for counts in self._ways.fused)

    def _extras(self, rows: int) -> _Extras:
        shape, key_means, sinks = (rows, self.spec.heads), list[KeyMeans](), list[Sinks]()
        if self.calibration is not None:
            coefficients = self._cache.new_empty((*shape, self._layout.terms, 2), dtype=torch.float16)
            key_means += [KeyMeans(*self.calibration, waves, coefficients) for waves in self._waves]
        if self.sinks is not None:
            sinks.append(Sinks(self.sinks, self.spec.scale, self.sinks.new_empty(shape)))
        return _Extras(tuple(key_means), tuple(sinks))

    def _append(self, qkv: ProductSource, step: PagedStep, extras: _Extras) -> Tensor:
        """Returns the positioned queries, [T, heads, stored_dim], and fills in their `extras`."""
        spec, layout, rows = self.spec, self._layout, qkv.rows
        queries = self._cache.new_empty((rows, spec.heads, spec.stored_dim), dtype=torch.float16)
        bounds = (step.slots, 0) if step.bounds is None else (step.bounds, len(step.bounds) - 1)
        inputs = self._cache, qkv.sums, queries, step.positions, step.slots, qkv.splits, rows, *bounds
        tokens, warps = (1, 1) if rows <= self._target.tuning.direct_rows else (_APPEND_VALUES // layout.dim_block, 4)
        grid = triton.cdiv(rows, tokens), spec.heads + (2 * spec.kv_heads if spec.projected > 1 else 0)
        launch(append_tokens, grid, *inputs, *self._angles, *self._norms, *extras, layout, tokens, num_warps=warps)
        return queries

    def _decode(
        self, queries: Tensor, step: PagedStep, extras: _Extras, input_buffers: tuple[InputBuffer, ...]
    ) -> None:
        spec, layout, rows, target = self.spec, self._layout, step.decodes, self._target
        together = tuned.HEADS if self._tuned else _PORTABLE_HEADS
        blocks = spec.kv_heads * triton.cdiv(layout.queries, together) * layout.slices
        runs = Runs.of(step, *(min(MAX_KV_SPLITS, triton.cdiv(target.warps, blocks * n)) for n in (1, rows)))
        sums = queries.new_empty((rows, spec.heads, runs.lone_splits, spec.stored_dim), dtype=torch.float32)
        stats, items = sums.new_empty(rows, spec.heads, runs.lone_splits, 2), blocks * runs.batch_splits
        buffers = self._cache, queries, sums, stats, step.tables, *runs
        numbers = step.tables.stride(0), spec.reach, spec.scale * math.log2(math.e), extras.key_means, layout
        if self._tuned:
            warps = 1 if rows == 1 else tuned.GROUP_WARPS
            # Offered all the registers, Hopper's assembler loads so much of a wide FP16 head ahead that it spills.
            unlimited = warps > 1 and target.capability == 90 and layout.head_dim > 128 and max(layout.bits) == 16
            options = {"num_warps": warps, "maxnreg": None if unlimited else tuned.registers_for(layout)}
            grid = triton.cdiv(items, warps), rows
            launch(tuned.tuned_decode, grid, *buffers, *numbers, target.turing, warps, **options)
        else:
            widest = 0 if rows == 1 or target.turing else min(_PORTABLE_SUMS // layout.dim_block, 4 * _PORTABLE_HEADS)
            heads = _PORTABLE_HEADS, max(widest, _PORTABLE_HEADS)
            launch(portable_decode, (items, rows), *buffers, *numbers, *heads, num_stages=1)
        grid = rows, triton.cdiv(spec.heads * spec.head_dim, 128)
        launch(merge_splits, grid, sums, stats, *runs, spec.reach, extras.sinks, input_buffers, layout, MAX_KV_SPLITS)

    def _unpacked_prefill(
        self,
        queries: Tensor,
        table: Tensor,
        span: Prefill,
        extras: _Extras,
        out: Tensor,
        attend: Callable[..., Tensor] | None = None,
    ) -> None:
        """Attends to an FP16 copy of the context. A long one is copied a few KV heads at a time."""
        spec, group = self.spec, self.spec.heads // self.spec.kv_heads
        attend, visible = attend or attend_span, first_visible(spec, span.count, span.length)
        first, end = visible // KV_TILE, triton.cdiv(span.length, KV_TILE)
        # torch keeps a freed block but cannot enlarge it, so a new size for each chunk of a prompt would fill the card.
        capacity = KV_TILE * min(triton.next_power_of_2(end - first), len(table) * self._layout.page_tiles)
        head = 2 * capacity * spec.stored_dim
        room = queries.new_empty(min(spec.kv_heads * head, max(UNPACKED_BYTES // 2, head)))
        tokens, most = slice(visible - first * KV_TILE, span.length - first * KV_TILE), len(room) // head
        for start in range(0, spec.kv_heads, most):
            count = min(most, spec.kv_heads - start)
            keys, values = room[: count * head].view(2, capacity, count, spec.stored_dim)
            operands = self._cache, table, keys, values, first, start, extras.key_means, self._layout
            launch(gather_kv_tiles, (end - first, count), *operands, num_warps=4 if spec.stored_dim <= 256 else 8)
            own, heads = (
                replace(spec, heads=count * group, kv_heads=count),
                slice(start * group, (start + count) * group),
            )
            sinks = [each.shifted[:, heads] for each in extras.sinks]
            out[:, heads] = attend(own, queries[:, heads], keys[tokens], values[tokens], *sinks)[..., : spec.head_dim]
