"""Gated attention to the blocks of tokens that an indexer chooses."""

from dataclasses import dataclass, replace

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.attention import Attention, StoredAttention
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import AttentionSpec, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.sparse import CPU_ROWS, SCORE_BYTES, IndexShape, IndexWeights, SparseCache
from kodkod.models.streams import SparseAttentionSpec
from kodkod.protocol.types import PAGE_SIZE
from kodkod.system.units import ceil_div

_LAUNCHES = 6


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Its `entry` ends in the index's matrix."""

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        cache, (q, k, v, index) = self.attender, entry.values()
        q, gates = torch.unflatten(q, 1, (-1, 2, cache.spec.head_dim)).permute(2, 0, 1, 3).contiguous().flatten(2)
        if isinstance(cache, SparseCache):  # the stand-in that calibrates keys reads a short text whole
            step = cache.choosing(index, step)
        return self.kernels.swiglu(Ready((gates, cache(q, k, v, step))), then, "sigmoid")


class StoredSparseAttention(StoredAttention):
    """Every rank has the whole index, and so chooses the same blocks."""

    def __init__(
        self, checkpoint: Checkpoint, spec: SparseAttentionSpec, sharder: Sharder, whole: object = None
    ) -> None:
        super().__init__(checkpoint, spec.dense, sharder)
        self.linears[-1:-1] = find_linears(checkpoint, [spec.index])
        self.launches += _LAUNCHES
        self._index_norms, dim = [StoredNorm(checkpoint, norm) for norm in spec.index_norms], spec.index_norms[0].width
        self._index = IndexShape(
            spec.index.out_features // dim - 1, dim, len(spec.rope.frequencies), spec.block, spec.kept
        )

    def footprint(self, work: Workload) -> Footprint:
        index, costs, paged = self._index, work.costs, self._paged
        row = index.width * costs.item * (2 if costs.fused else 8 + 3 * index.block) + 4 * (index.kept + 1)
        sums = 4 * paged.heads * (paged.stored_dim + 16) * ceil_div(index.most_tokens, index.split_tokens)
        if costs.on_gpu and costs.fused:
            scratch, position = SCORE_BYTES + work.sequences * sums, 0
        else:  # the reference reads the index keys of one sequence, in twice the precision
            scratch, position = CPU_ROWS * sums, ceil_div(4 * CPU_ROWS if costs.fused else 32 * index.dim, index.block)
        own = Footprint(
            weights=sum(norm.nbytes for norm in self._index_norms),
            page=index.page_keys(PAGE_SIZE) * index.dim * costs.item,
            scratch=scratch,
            scratch_per_position=position,
            graph_scratch=work.sequences * sums,
        )
        return super().footprint(work) + own + work.activations(row)

    def load(self, target: LoadTarget) -> SparseAttention:
        """The index's matrix is loaded where another layer has its gates'."""
        return SparseAttention(**vars(replace(super().load(target), gated=False)))

    def _cache(
        self, kernels: Kernels, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None
    ) -> SparseCache:
        factors = torch.stack([norm.read(kernels.device) for norm in self._index_norms])
        weights = IndexWeights(self._index, factors, self._index_norms[0].eps)
        return kernels.sparse_attention(spec, pages, rotary, norms, weights)
