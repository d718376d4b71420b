"""One layer's recurrent state on the Triton backends, which share its kernels."""

from functools import partial

import torch
import triton
from torch import Tensor

from kodkod.kernels.choice.chooser import STANDARD
from kodkod.kernels.choice.trials import describe_rows, recurrent_trial
from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.linear import PendingProduct
from kodkod.kernels.gpu.portable import mamba
from kodkod.kernels.gpu.portable.recurrent import Heads, Held, advance_rows
from kodkod.kernels.gpu.portable.recurrent_columns import RowScratch, advance_columns, columns_for, prepare_rows
from kodkod.kernels.gpu.portable.recurrent_prefill import Prepared, finish_chunks, prepare_chunks, scan_chunks
from kodkod.kernels.gpu.portable.spans import spans_of
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.side_projection import PendingSideProduct
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.kernels.ops.recurrent import CHUNK, DecodeRows, Recurrence, RecurrentWeights, in_pieces, slots_of
from kodkod.kernels.ops.weights import HADAMARD_BLOCK

_STATE_PER_WARP = 32 * 64  # values, so that a decode keeps 64 in each thread's registers
_WARP_COLUMNS = 16  # of a state in a prefill
_SPLIT_ROWS = range(1, ALIKE_ROWS + 1)  # the ways round differently, so one contest decides for all these

_Gates = tuple[Tensor, int, Tensor, int, int]
"""`advance_rows`' arguments from `strengths` to HIDDEN."""


def triton_recurrence(weights: RecurrentWeights, slots: int, target: Target) -> Recurrence:
    return (TritonMamba if weights.shape.mamba else TritonRecurrence)(weights, slots, target)


class TritonRecurrence(Recurrence):
    def __init__(
        self,
        weights: RecurrentWeights,
        slots: int,
        target: Target | None = None,
        split: bool | None = None,
    ) -> None:
        """split: whether few decodes split a state by columns. By default the target's chooser says."""
        super().__init__(weights, slots, torch.float16)
        target = target or Target.of(weights.norm.device)
        shape, self._turing = weights.shape, target.turing
        self._heads = Heads.of(shape)
        self._held = Held(self.history, weights.filters, weights.rates, weights.offsets, weights.norm, weights.eps)
        # EXL3's transforms can be part of a program only if its head is made of their blocks.
        self._whole_blocks = all(dim % HADAMARD_BLOCK == 0 == dim & (dim - 1) for dim in shape[2:4])
        self._columns = columns_for(self._heads, target.multiprocessors)
        self._split = self._choose(target) if split is None else split
        self._tickets = self.states.new_zeros(self._split * _SPLIT_ROWS[-1] * shape.value_heads, dtype=torch.int32)

    @property
    def alike_rows(self) -> int:
        """With other heads, cuBLAS finds the strengths and decays, and its rounding follows the number of rows."""
        return ALIKE_ROWS if self._whole_blocks else 1

    @property
    def reads_bounds(self) -> bool:
        return True

    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        """A prefill takes three launches, and as many for each stop. With `bounds`, all of a step's take three."""
        qkv, gate, strength, decay = (x if x.stride(1) == 1 else x.contiguous() for x in (qkv, gate, strength, decay))
        gates = strength, strength.stride(0), decay, decay.stride(0)
        out = (qkv.new_empty if step.bounds is None else qkv.new_zeros)(len(qkv), self.weights.shape.width)
        self._decode(ProductSource.of(Ready((qkv, gate))), (*gates, 0), step, (InputBuffer(out, out.shape[1]),))
        heads, ends, inputs = self._heads, slots_of(step), (qkv, qkv.stride(0))
        if not (launches := spans_of(in_pieces(step), len(out), ends[0])):
            return out
        prepared = self._scratch(max(spans.blocks(1, CHUNK) for spans in launches))
        warps = 1 if self._turing else min(heads.value_block // _WARP_COLUMNS, 2)
        blocks = heads.count, triton.cdiv(heads.value_dim, warps * _WARP_COLUMNS)
        for spans in launches:
            chunks = spans.blocks(1, CHUNK), heads.count
            launch(prepare_chunks, chunks, *inputs, *gates, self._held, prepared, ends[0], *spans, heads)
            scan = self.states, prepared, out, *ends, *spans, warps * _WARP_COLUMNS, heads
            launch(scan_chunks, (*blocks, max(spans.prompts, 1)), *scan, num_warps=warps, num_stages=2)
            launch(finish_chunks, chunks, out, gate, gate.stride(0), *inputs, self._held, *ends, *spans, heads)
        return out

    def between(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes one launch between the two products, or two with split states."""
        if not step.only_decodes or not self._whole_blocks:
            return super().between(entry, step, then)
        source, gates = self._source(entry)
        sink = ProjectionSink(then, source.rows, self.weights.shape.width, self.states.device)
        self._decode(source, gates, step, sink.input_buffers)
        return sink.product()

    def _choose(self, target: Target) -> bool:
        shape, standard = self.weights.shape, partial(TritonRecurrence, self.weights, target=target, split=False)
        makers = {STANDARD: standard, "split-state": partial(standard, split=True)}
        prepares = {name: partial(recurrent_trial, make, standard) for name, make in makers.items()}
        size = f"{shape.value_heads} heads of {shape.key_dim} x {shape.value_dim}, {describe_rows(_SPLIT_ROWS)}"
        return target.chooser.choose("recurrent decode", size, prepares) != STANDARD

    def _source(self, entry: Product) -> tuple[ProductSource, _Gates]:
        if isinstance(entry, PendingSideProduct):
            return ProductSource.of(entry), (entry.input_buffers[-1].out, 0, entry.weights, 0, entry.weights.shape[1])
        qkv, gate, strength, decay = self._inputs(entry)
        assert strength.stride(1) == decay.stride(1) == 1
        return ProductSource.of(Ready((qkv, gate))), (strength, strength.stride(0), decay, decay.stride(0), 0)

    def _decode(
        self, source: ProductSource, gates: _Gates, step: PagedStep, input_buffers: tuple[InputBuffer, ...]
    ) -> None:
        heads = self._heads
        if not step.decodes:
            return
        if self._split and step.decodes in _SPLIT_ROWS:
            self._decode_by_columns(source, gates, step, input_buffers)
            return
        warps = min(max(heads.key_block * heads.value_block // _STATE_PER_WARP, 4), 16)
        runs = DecodeRows.of(step)
        arguments = self._held, self.records, runs, source.sums, source.splits, input_buffers, *gates, heads
        # One stage, since a draft's rows read what those before them write.
        launch(advance_rows, (heads.count, step.decodes), self.states, *arguments, num_warps=warps, num_stages=1)

    def _decode_by_columns(
        self, source: ProductSource, gates: _Gates, step: PagedStep, input_buffers: tuple[InputBuffer, ...]
    ) -> None:
        heads, rows, runs, columns = self._heads, step.decodes, DecodeRows.of(step), self._columns
        sizes = (2, heads.key_block), (3, heads.value_block), (2,)
        keys, values, kept = (self.weights.norm.new_empty(rows, heads.count, *size) for size in sizes)
        scratch = RowScratch(keys, values, kept, self.history.new_empty(rows, *self.history.shape[1:]))
        inputs = source.sums, source.splits, *gates
        launch(prepare_rows, (heads.count, rows), runs.depths, runs, self._held, self.records, scratch, *inputs, heads)
        size = heads.key_block * columns
        warps = 1 if size <= _STATE_PER_WARP else min(max(size // _STATE_PER_WARP, 4), 16)  # the norm takes 4 rows
        grid = triton.cdiv(heads.value_dim, columns), heads.count, rows
        arguments = self._held, self.records, runs, scratch, self._tickets, input_buffers, columns, heads
        launch(advance_columns, grid, self.states, *arguments, num_warps=warps, num_stages=1)

    def _scratch(self, chunks: int) -> Prepared:
        heads = self._heads
        mixed = self.history.new_empty(chunks * CHUNK, heads.channels)
        triangles = () if self._turing else (self.history.new_empty(chunks, heads.count, 2, CHUNK, CHUNK),)
        return Prepared(mixed, triangles, self.weights.norm.new_empty(chunks, heads.count, 2, CHUNK))


class TritonMamba(Recurrence):
    def __init__(self, weights: RecurrentWeights, slots: int, target: Target) -> None:
        super().__init__(weights, slots, torch.float16)
        self._heads, self._turing = Heads.of(weights.shape), target.turing
        self._held = Held(self.history, weights.filters, weights.rates, weights.offsets, weights.norm, weights.eps)
        self._parts = triton.cdiv(weights.shape.value_dim, mamba.SCAN_COLUMNS)

    @property
    def reads_bounds(self) -> bool:
        return True

    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        return self.between(Ready((torch.cat([gate, qkv, decay], 1),)), step, Identity()).values()[0]

    def between(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes two launches between the two products. A prefill takes three, and two for each stop."""
        heads, rows, width = self._heads, entry.rows, self.weights.shape.width
        # A head is not made of EXL3's blocks, so such a product finishes its own results.
        if not step.only_decodes or (isinstance(entry, PendingProduct) and entry.input_buffers[0].scales):
            entry = Ready((entry.values()[0],))
        new = self.states.new_empty if step.bounds is None else self.states.new_zeros
        gated = mamba.Gated(new(rows, width), new(rows, heads.count * self._parts))
        if step.decodes:
            source, runs = ProductSource.of(entry), DecodeRows.of(step)
            warps = min(max(heads.key_block * heads.value_block // _STATE_PER_WARP, 4), 16)
            held = self.states, self._held, self.weights.skips, *self.weights.step_limits, self.records
            arguments = *held, runs, source.sums, source.splits, gated, heads
            launch(mamba.advance_mamba, (heads.count, step.decodes), *arguments, num_warps=warps, num_stages=1)
        if not step.only_decodes:
            self._prefill(entry.values()[0], step, gated)
        sink = ProjectionSink(then if step.only_decodes else Identity(), rows, width, self.states.device)
        grid = rows, triton.cdiv(width, mamba.NORM_COLUMNS)
        group_block = triton.next_power_of_2(heads.group * self._parts)
        launch(
            mamba.norm_groups, grid, self.weights.norm, self.weights.eps, gated, sink.input_buffers, group_block, heads
        )
        return sink.product() if step.only_decodes else then.start(sink.product().values()[0])

    def _prefill(self, projected: Tensor, step: PagedStep, gated: mamba.Gated) -> None:
        projected = projected if projected.stride(1) == 1 else projected.contiguous()
        heads, (sources, targets), by_products = self._heads, slots_of(step), not self._turing
        inputs = projected, projected.stride(0), self._held
        for spans in spans_of(in_pieces(step), len(projected), sources):
            chunks = spans.blocks(1, CHUNK)
            mixed = self.history.new_empty(chunks * CHUNK, heads.channels)
            prepared = Prepared(mixed, (), self.states.new_empty(chunks, heads.count, 2, CHUNK))
            arguments = *inputs, *self.weights.step_limits, prepared, sources, *spans, by_products, heads
            launch(mamba.prepare_mamba, (chunks, heads.count), *arguments)
            scan = *inputs, self.weights.skips, self.states, prepared, gated, sources, targets, *spans
            grid = heads.count, self._parts, max(spans.prompts, 1)
            launch(mamba.scan_mamba, grid, *scan, by_products, heads, num_warps=mamba.SCAN_WARPS, num_stages=2)
