"""One layer's cache and attention on the Triton tiers, which differ only in the decode kernel."""

import math

import torch
import triton
from torch import Tensor

from kodkod.kernels.gpu.fused_ops import Sink, Source
from kodkod.kernels.gpu.fusion.operands import Inlet
from kodkod.kernels.gpu.portable.decode import MAX_SPLITS, merge_splits, portable_decode
from kodkod.kernels.gpu.portable.key_calibration import Centres
from kodkod.kernels.gpu.portable.kv_cache import Layout, append_tokens, gather_slabs
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.tuned import decode as tuned
from kodkod.kernels.gpu.tuned.fragments import ALL_REGISTERS, MAX_REGISTERS
from kodkod.kernels.ops.attention import FEW_TERMS, SLAB, AttentionSpec, Cache, HeadNorms, PagedStep, Prefill, Rotary
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.reference.sdpa import attend_span, first_visible

_PORTABLE_HEADS = 16
_APPEND_VALUES = 2048  # that a program takes in a prefill


class SlabAttention(Cache):
    def __init__(
        self, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None, target: Target, *, tuned: bool
    ) -> None:
        assert spec.page_size % SLAB == 0
        super().__init__(spec, rotary, norms)
        self._target, self._tuned = target, tuned
        self._layouts = {terms: Layout.of(spec, terms) for terms in (FEW_TERMS, *spec.term_counts)}
        self._angles = rotary.cos.contiguous(), rotary.sin.contiguous(), rotary.query_gains
        self._waves = () if self.fit is None else (rotary.waves,)
        self._norms = (norms.query.contiguous(), norms.key.contiguous(), norms.eps) if norms else (None, None, 0.0)
        self.allocate(pages)

    def allocate(self, pages: int) -> None:
        self._cache = self._angles[0].new_empty(0, dtype=torch.int16)  # frees the old pages first
        shape = pages * self._layout.page_slabs, self.spec.kv_heads, self._layout.size
        self._cache = self._cache.new_zeros(shape)  # unused tokens must be finite

    @property
    def _layout(self) -> Layout:
        """The slabs are the same in each."""
        return self._layouts[FEW_TERMS if self.fit is None else self.fit.terms.shape[1]]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        return self.between(Ready((q, k, v)), step, Identity()).values()[0]

    def between(self, qkv: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes three launches after the product: append, attend and merge."""
        spec, row = self.spec, step.decodes
        centres = self._centres(qkv.rows)
        queries = self._append(Source.of(qkv), step, centres)
        rows, width = len(queries), spec.heads * spec.head_dim
        if not step.prefills:
            sink = Sink(then, rows, width, queries.device)
            self._decode(queries, step, centres, sink.inlets)
            return sink.product()
        out = queries.new_empty(rows, spec.heads, spec.head_dim)
        if row:
            self._decode(queries, step, centres, (Inlet(out, width),))
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            tokens = slice(row, row + span.count)
            out[tokens] = attend_span(spec, queries[tokens], *self._gather(table, span, centres))[..., : spec.head_dim]
            row += span.count
        return then.start(out.flatten(1))

    def _centres(self, rows: int) -> tuple[Centres, ...]:
        if self.fit is None:
            return ()
        coefficients = self._cache.new_empty((rows, self.spec.heads, self._layout.terms, 2), dtype=torch.float16)
        return tuple(Centres(*self.fit, waves, coefficients) for waves in self._waves)

    def _append(self, qkv: Source, step: PagedStep, centres: tuple[Centres, ...]) -> Tensor:
        """Returns the positioned queries, [T, heads, stored_dim], and fills in their coefficients."""
        spec, layout, rows = self.spec, self._layout, qkv.rows
        queries = self._cache.new_empty((rows, spec.heads, spec.stored_dim), dtype=torch.float16)
        inputs = self._cache, qkv.sums, queries, step.positions, step.slots, qkv.splits, rows
        tokens, warps = (1, 1) if rows <= self._target.tuning.direct_rows else (_APPEND_VALUES // layout.dim_block, 4)
        grid = triton.cdiv(rows, tokens), spec.heads + 2 * spec.kv_heads
        launch(append_tokens, grid, *inputs, *self._angles, *self._norms, centres, layout, tokens, num_warps=warps)
        return queries

    def _decode(
        self, queries: Tensor, step: PagedStep, centres: tuple[Centres, ...], inlets: tuple[Inlet, ...]
    ) -> None:
        spec, layout, sequences = self.spec, self._layout, step.decodes
        blocks = spec.kv_heads * triton.cdiv(layout.queries, tuned.HEADS if self._tuned else _PORTABLE_HEADS)
        splits = min(MAX_SPLITS, triton.cdiv(self._target.warps, blocks * sequences))
        partial = queries.new_empty((sequences, spec.heads, splits, spec.stored_dim), dtype=torch.float32)
        stats = partial.new_empty(sequences, spec.heads, splits, 2)
        window, grid = spec.reach, (blocks, splits, sequences)
        buffers = self._cache, queries, step.tables, step.lengths, partial, stats
        numbers = step.tables.stride(0), window, spec.scale * math.log2(math.e), centres, layout
        if self._tuned:
            lean = spec.stored_dim <= 128 and max(spec.key_bits, spec.value_bits) <= 4 and layout.terms == FEW_TERMS
            registers = MAX_REGISTERS if lean else ALL_REGISTERS
            launch(tuned.tuned_decode, grid, *buffers, *numbers, self._target.turing, num_warps=1, maxnreg=registers)
        else:
            launch(portable_decode, grid, *buffers, *numbers, _PORTABLE_HEADS, num_stages=1)
        blocks = triton.cdiv(spec.heads * spec.head_dim, 128)
        launch(
            merge_splits, (sequences, blocks), partial, stats, step.lengths, inlets, window, splits, layout, MAX_SPLITS
        )

    def _gather(self, table: Tensor, span: Prefill, centres: tuple[Centres, ...]) -> tuple[Tensor, Tensor]:
        spec = self.spec
        visible = first_visible(spec, span.count, span.length)
        first, end = visible // SLAB, triton.cdiv(span.length, SLAB)
        # torch keeps a freed block but cannot enlarge it, so a new size for each chunk of a prompt would fill the card.
        room = min(triton.next_power_of_2(end - first), len(table) * self._layout.page_slabs)
        keys, values = self._cache.new_empty((2, room * SLAB, spec.kv_heads, spec.stored_dim), dtype=torch.float16)
        grid = end - first, spec.kv_heads
        launch(gather_slabs, grid, self._cache, table, keys, values, first, centres, self._layout)
        tokens = slice(visible - first * SLAB, span.length - first * SLAB)
        return keys[tokens], values[tokens]
