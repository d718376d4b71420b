"""One layer's recurrent state on the Triton backends, which share its kernels."""

import torch
import triton
from torch import Tensor

from kodkod.kernels.gpu.fused_ops import ProductSource, ProjectionSink
from kodkod.kernels.gpu.fusion.operands import InputBuffer
from kodkod.kernels.gpu.portable.recurrent import Heads, Held, advance_rows
from kodkod.kernels.gpu.portable.recurrent_prefill import Prepared, finish_chunks, prepare_chunks, scan_chunks
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.side_projection import PendingSideProduct
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.recurrent import CHUNK, Recurrence, RecurrentWeights, slots_of
from kodkod.kernels.ops.weights import HADAMARD_BLOCK

_STATE_PER_WARP = 32 * 64  # values, so that a decode keeps 64 in each thread's registers
_WARP_COLUMNS = 16  # of a state in a prefill

_Gates = tuple[Tensor, int, Tensor, int, int]
"""`advance_rows`' arguments from `strengths` to HIDDEN."""


class TritonRecurrence(Recurrence):
    def __init__(self, weights: RecurrentWeights, slots: int) -> None:
        super().__init__(weights, slots, torch.float16)
        shape, self._turing = weights.shape, Target.of(weights.norm.device).turing
        self._heads = Heads.of(shape)
        self._held = Held(self.history, weights.filters, weights.rates, weights.offsets, weights.norm, weights.eps)
        # EXL3's transforms can be part of a program only if its head is made of their blocks.
        self._whole_blocks = all(dim % HADAMARD_BLOCK == 0 == dim & (dim - 1) for dim in shape[2:4])

    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        """A prefill takes three launches, however long it is."""
        qkv, gate, strength, decay = (x if x.stride(1) == 1 else x.contiguous() for x in (qkv, gate, strength, decay))
        gates = strength, strength.stride(0), decay, decay.stride(0)
        out, row = qkv.new_empty(gate.shape), step.decodes
        self._decode(ProductSource.of(Ready((qkv, gate))), (*gates, 0), step, (InputBuffer(out, out.shape[1]),))
        if not step.prefills:
            return out
        heads, ends, inputs = self._heads, slots_of(step), (qkv, qkv.stride(0))
        prepared = self._scratch(max(span.count for span in step.prefills))
        warps = 1 if self._turing else min(heads.value_block // _WARP_COLUMNS, 2)
        blocks = heads.count, triton.cdiv(heads.value_dim, warps * _WARP_COLUMNS)
        for index, span in enumerate(step.prefills, step.decodes):
            tokens, chunks = (index, row, span.count), (triton.cdiv(span.count, CHUNK), heads.count)
            launch(prepare_chunks, chunks, *inputs, *gates, self._held, prepared, ends[0], *tokens, heads)
            scan = self.states, prepared, out, *ends, *tokens, warps * _WARP_COLUMNS, heads
            launch(scan_chunks, blocks, *scan, num_warps=warps, num_stages=2)
            launch(finish_chunks, chunks, out, gate, gate.stride(0), *inputs, self._held, *ends, *tokens, heads)
            row += span.count
        return out

    def between(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        """A decode step takes one launch between the two products."""
        if step.prefills or not self._whole_blocks:
            return super().between(entry, step, then)
        source, gates = self._source(entry)
        sink = ProjectionSink(then, source.rows, self.weights.shape.width, self.states.device)
        self._decode(source, gates, step, sink.input_buffers)
        return sink.product()

    def _source(self, entry: Product) -> tuple[ProductSource, _Gates]:
        if isinstance(entry, PendingSideProduct):
            return ProductSource.of(entry), (entry.input_buffers[-1].out, 0, entry.weights, 0, entry.weights.shape[1])
        qkv, gate, strength, decay = entry.values()
        assert strength.stride(1) == decay.stride(1) == 1
        return ProductSource.of(Ready((qkv, gate))), (strength, strength.stride(0), decay, decay.stride(0), 0)

    def _decode(
        self, source: ProductSource, gates: _Gates, step: PagedStep, input_buffers: tuple[InputBuffer, ...]
    ) -> None:
        heads = self._heads
        warps = min(max(heads.key_block * heads.value_block // _STATE_PER_WARP, 4), 16)
        arguments = self._held, *slots_of(step), source.sums, source.splits, input_buffers, *gates, heads
        # One stage, since a draft's rows read what those before them write.
        launch(advance_rows, (heads.count, step.decodes), self.states, *arguments, num_warps=warps, num_stages=1)

    def _scratch(self, tokens: int) -> Prepared:
        chunks, heads = triton.cdiv(tokens, CHUNK), self._heads
        mixed = self.history.new_empty(chunks * CHUNK, heads.channels)
        triangles = () if self._turing else (self.history.new_empty(chunks, heads.count, 2, CHUNK, CHUNK),)
        return Prepared(mixed, triangles, self.states.new_empty(chunks, heads.count, 2, CHUNK))
