"""One layer's sparse attention on the Triton backends. Its keys and values are stored as any layer's."""

import math
from functools import partial

import torch
from torch import Tensor

from kodkod.kernels.gpu.attention import TritonAttention, Ways
from kodkod.kernels.gpu.fused_ops import ProductSource
from kodkod.kernels.gpu.portable.key_calibration import KeyMeans
from kodkod.kernels.gpu.runtime.launch import Target, launch
from kodkod.kernels.gpu.sparse.attend import HEADS, decode_chosen, merge_chosen, prefill_chosen
from kodkod.kernels.gpu.sparse.index import TritonIndex
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.ops.sparse import MOST_SPLITS, IndexWeights, SparseCache, SparseStep
from kodkod.system.units import ceil_div


class TritonSparse(SparseCache, TritonAttention):
    def __init__(
        self,
        spec: AttentionSpec,
        pages: int,
        rotary: Rotary,
        norms: HeadNorms | None,
        weights: IndexWeights,
        target: Target,
    ) -> None:
        assert not spec.sinks and spec.window is None and spec.softcap is None
        self.index = TritonIndex(weights, pages, spec.page_size, rotary, target)
        TritonAttention.__init__(self, spec, pages, rotary, norms, target, tuned=False, ways=Ways())
        self._scale = spec.scale * math.log2(math.e)
        self._options = {"num_stages": 1, "num_warps": 4 if spec.stored_dim <= 128 else 8}

    def _in_stages(self, source: ProductSource, step: PagedStep, then: Projection) -> Product:
        if not isinstance(step, SparseStep):
            return super()._in_stages(source, step, then)
        extras, row = self._extras(source.rows), step.decodes
        queries = self._append(source, step, extras)
        out = queries.new_empty(source.rows, self.spec.heads, self.spec.head_dim)
        self._decode_chosen(queries, step, extras.key_means, out)
        for span, table in zip(step.prefills, step.tables[step.decodes :], strict=False):
            tokens = slice(row, row + span.count)
            attend = partial(self._prefill_chosen, step.chosen[tokens], step.positions[tokens])
            self._unpacked_prefill(queries[tokens], table, span, extras, out[tokens], attend)
            row += span.count
        return then.start(out.flatten(1))

    def _decode_chosen(self, queries: Tensor, step: SparseStep, key_means: tuple[KeyMeans, ...], out: Tensor) -> None:
        spec, layout, index, rows = self.spec, self._layout, self.index.shape, step.decodes
        splits, cuts = ceil_div(index.most_tokens, index.split_tokens), (index.kept, index.split_tokens)
        sums = queries.new_empty((rows, spec.heads, splits, spec.stored_dim), dtype=torch.float32)
        stats, grid = sums.new_empty(rows, spec.heads, splits, 2), (rows, self._groups(spec), splits)
        buffers = self._cache, queries, sums, stats, step.chosen, step.positions, step.tables, step.tables.stride(0)
        launch(decode_chosen, grid, *buffers, *cuts, self._scale, key_means, layout, index.block, **self._options)
        grid = rows, spec.heads, layout.groups
        launch(merge_chosen, grid, out, sums, stats, step.positions, *cuts, splits, layout, index.block, MOST_SPLITS)

    def _prefill_chosen(
        self, chosen: Tensor, positions: Tensor, own: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        out, index = q.new_empty(q.shape), self.index.shape
        operands = q, keys, values, chosen, positions, index.kept, own.kv_heads, self._scale, self._layout, index.block
        launch(prefill_chosen, (len(q), self._groups(own)), out, *operands, **self._options)
        return out

    def _groups(self, own: AttentionSpec) -> int:
        return own.kv_heads * ceil_div(self._layout.queries, HEADS)
