"""One layer's cache and attention on the Triton backends, which differ only in the decode kernel."""

import math

import torch
import triton
from torch import Tensor

from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.portable.decode import MAX_KV_SPLITS, merge_splits, portable_decode
from kodkod.kernels.gpu.portable.key_calibration import KeyMeans
from kodkod.kernels.gpu.portable.kv_cache import CacheLayout, append_tokens, gather_kv_tiles
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import decode as tuned
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS
from kodkod.kernels.ops.attention import FEW_TERMS, KV_TILE, AttentionSpec, Cache, HeadNorms, PagedStep, Prefill, Rotary
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.reference.sdpa import attend_span, first_visible

_PORTABLE_HEADS = 16
_APPEND_VALUES = 2048  # that a program takes in a prefill


class TritonAttention(Cache):
    def __init__(
        self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None, target: Target, *, tuned: bool
    ) -> None:
        assert spec.page_size % KV_TILE == 0
        super().__init__(spec, rotary, norms)
        self._target, self._tuned = target, tuned
        self._layouts = {terms: CacheLayout.of(spec, terms) for terms in (FEW_TERMS, *spec.term_counts)}
        self._angles = rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.query_gains
        self._waves = () if self.calibration is None else (rotary.waves,)
        self._norms = (norms.query.contiguous(), norms.key.contiguous(), norms.eps) if norms else (None, None, 0.0)
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        self._cache = self._angles[0].new_empty(0, dtype=torch.int16)  # frees the old pages first
        shape = pages * self._layout.page_tiles, self.spec.kv_heads, self._layout.size
        self._cache = self._cache.new_zeros(shape)  # unused tokens must be finite

    @property
    def _layout(self) -> CacheLayout:
        """The layout for the current calibration. KV tiles are stored alike in all of them."""
        return self._layouts[FEW_TERMS if self.calibration is None else self.calibration.terms.shape[1]]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        return self.between(Ready((q, k, v)), step, Identity()).values()[0]

    def between(self, qkv: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes three launches after the product: append, attend and merge."""
        spec, dim, row = self.spec, self.spec.head_dim, step.decodes
        key_means = self._key_means(qkv.rows)
        queries = self._append(ProductSource.of(qkv), step, key_means)
        rows, width = len(queries), spec.heads * dim
        if not step.prefills:
            sink = ProjectionSink(then, rows, width, queries.device)
            self._decode(queries, step, key_means, sink.input_buffers)
            return sink.product()
        out = queries.new_empty(rows, spec.heads, dim)
        if row:
            self._decode(queries, step, key_means, (InputBuffer(out, width),))
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            tokens = slice(row, row + span.count)
            out[tokens] = attend_span(spec, queries[tokens], *self._gather(table, span, key_means))[..., :dim]
            row += span.count
        return then.start(out.flatten(1))

    def _key_means(self, rows: int) -> tuple[KeyMeans, ...]:
        if self.calibration is None:
            return ()
        coefficients = self._cache.new_empty((rows, self.spec.heads, self._layout.terms, 2), dtype=torch.float16)
        return tuple(KeyMeans(*self.calibration, waves, coefficients) for waves in self._waves)

    def _append(self, qkv: ProductSource, step: PagedStep, key_means: tuple[KeyMeans, ...]) -> Tensor:
        """Returns the positioned queries, [T, heads, stored_dim], and fills in their coefficients."""
        spec, layout, rows = self.spec, self._layout, qkv.rows
        queries = self._cache.new_empty((rows, spec.heads, spec.stored_dim), dtype=torch.float16)
        inputs = self._cache, qkv.sums, queries, step.positions, step.slots, qkv.splits, rows
        tokens, warps = (1, 1) if rows <= self._target.tuning.direct_rows else (_APPEND_VALUES // layout.dim_block, 4)
        grid = triton.cdiv(rows, tokens), spec.heads + 2 * spec.kv_heads
        launch(append_tokens, grid, *inputs, *self._angles, *self._norms, key_means, layout, tokens, num_warps=warps)
        return queries

    def _decode(
        self, queries: Tensor, step: PagedStep, key_means: tuple[KeyMeans, ...], input_buffers: tuple[InputBuffer, ...]
    ) -> None:
        spec, layout, sequences = self.spec, self._layout, step.decodes
        blocks = spec.kv_heads * triton.cdiv(layout.queries, tuned.HEADS if self._tuned else _PORTABLE_HEADS)
        splits = min(MAX_KV_SPLITS, triton.cdiv(self._target.warps, blocks * sequences))
        partial = queries.new_empty((sequences, spec.heads, splits, spec.stored_dim), dtype=torch.float32)
        stats = partial.new_empty(sequences, spec.heads, splits, 2)
        window, grid = spec.reach, (blocks, splits, sequences)
        buffers = self._cache, queries, step.tables, step.lengths, partial, stats
        numbers = step.tables.stride(0), window, spec.scale * math.log2(math.e), key_means, layout
        if self._tuned:
            lean = spec.stored_dim <= 128 and max(spec.key_bits, spec.value_bits) <= 4 and layout.terms == FEW_TERMS
            registers = MAX_REGISTERS if lean else ALL_REGISTERS
            launch(tuned.tuned_decode, grid, *buffers, *numbers, self._target.turing, num_warps=1, maxnreg=registers)
        else:
            launch(portable_decode, grid, *buffers, *numbers, _PORTABLE_HEADS, num_stages=1)
        merge_grid = sequences, triton.cdiv(spec.heads * spec.head_dim, 128)
        arguments = partial, stats, step.lengths, input_buffers, window, splits, layout, MAX_KV_SPLITS
        launch(merge_splits, merge_grid, *arguments)

    def _gather(self, table: Tensor, span: Prefill, key_means: tuple[KeyMeans, ...]) -> tuple[Tensor, Tensor]:
        spec = self.spec
        visible = first_visible(spec, span.count, span.length)
        first, end = visible // KV_TILE, triton.cdiv(span.length, KV_TILE)
        # torch keeps a freed block but cannot enlarge it, so a new size for each chunk of a prompt would fill the card.
        capacity = min(triton.next_power_of_2(end - first), len(table) * self._layout.page_tiles)
        keys, values = self._cache.new_empty(
            (2, capacity * KV_TILE, spec.kv_heads, spec.stored_dim), dtype=torch.float16
        )
        grid = end - first, spec.kv_heads
        launch(gather_kv_tiles, grid, self._cache, table, keys, values, first, key_means, self._layout)
        tokens = slice(visible - first * KV_TILE, span.length - first * KV_TILE)
        return keys[tokens], values[tokens]
