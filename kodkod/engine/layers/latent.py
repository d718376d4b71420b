"""Multi-head latent attention over a paged cache. Ranks divide the heads, and each caches every latent."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint, Unpacked
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, StoredLayer, TokenMixer, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import GROUP, PagedStep
from kodkod.kernels.ops.latent import ABSORBED_ROWS, CPU_SPAN, CPU_SPLIT_BLOCKS, LatentCache, LatentSpec, LatentWeights
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.kernels.reference.sdpa import UNPACKED_BYTES
from kodkod.models.latent import LatentAttentionSpec
from kodkod.protocol.types import PAGE_SIZE, CacheMode
from kodkod.system.units import round_up

_MASK_BYTES = 4096  # for each position, when the reference builds a mask for a few hundred queries


@dataclass(frozen=True, kw_only=True)
class LatentAttention(TokenMixer):
    cache: LatentCache
    query_up: Projection | None

    def cached(self) -> CachedTensors:
        return CachedTensors(by_page=self.cache.by_page())

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        return self.kernels.attend_latents(self.cache, entry, self.query_up, step, then)


class StoredLatent(StoredLayer[LatentAttention]):
    launches = 3

    def __init__(
        self, checkpoint: Checkpoint, spec: LatentAttentionSpec, sharder: Sharder, whole: object = None
    ) -> None:
        *self.linears, self._up = find_linears(checkpoint, (*spec.matrices, spec.up))
        self._norms = [StoredNorm(checkpoint, norm) for norm in spec.norms]
        self._rope, self._heads, self._sharding = spec.rope, range(spec.heads), OutputSharding()
        self._paged = LatentSpec(
            heads=spec.heads,
            rank=spec.norm.width,
            query_rank=spec.query.out_features if spec.bottleneck else 0,
            plain_dim=spec.plain_dim,
            rotary_dim=2 * spec.rope.pairs,
            value_dim=spec.value_dim,
            scale=spec.scale,
            interleaved=spec.rope.interleaved,
            bits=16,
            page_size=PAGE_SIZE,
        )
        if sharder.ranks > 1:
            self._shard(sharder)

    def footprint(self, work: Workload) -> Footprint:
        spec, costs = self._spec_for(work.mode), work.costs
        values = round_up(spec.value_dim, GROUP if costs.on_cpu_backend else 1)
        up = spec.heads * (spec.plain_dim + values) * spec.stored_rank
        weights = up * (2 if costs.packed else 4) + sum(norm.nbytes for norm in self._norms)
        own = Footprint(weights=weights, page=spec.page_bytes, loading=16 * up)  # which rotates it in float32
        row = 2 * spec.query_rank + spec.stored_dim + spec.heads * (spec.query_dim + 2 * spec.value_dim)
        own += work.activations((row + self._sharding.row_values) * costs.item) + _attending(spec, work)
        groups = self.linears[:2], self.linears[2:-1], self.linears[-1:]
        return own + work.projections(*filter(None, groups))

    def load(self, target: LoadTarget) -> LatentAttention:
        kernels, caches = target.kernels, target.caches
        norm, *query_norm = (each.weights(kernels.device) for each in self._norms)
        weights = LatentWeights(query_norm[0] if query_norm else None, norm, self._read_up(kernels.device))
        spec, (join_heads, join) = self._spec_for(caches.mode), self._sharding.joins(target.collectives)
        return LatentAttention(
            kernels=kernels,
            entry=load_projection(self.linears[:2], kernels),
            query_up=load_projection(self.linears[2:3], kernels) if query_norm else None,
            output=load_projection(self.linears[-1:], kernels),
            join=join,
            join_heads=join_heads,
            cache=kernels.latent_attention(spec, caches.pages(False), caches.tables.of(self._rope), weights),
        )

    def _read_up(self, device: torch.device) -> Tensor:
        """This rank's `LatentWeights.up`. It is multiplied head by head, so it is held as floats in any format."""
        up, layer, spec = self._up, self._up.layer, self._paged
        weight = dequantize(up.read(torch.device("cpu"))) if up.format.quantized else layer.read("weight")
        rows = features_of(self._heads, spec.plain_dim + spec.value_dim)
        return weight[rows.start : rows.stop, : spec.rank].reshape(spec.heads, -1, spec.rank).to(device)

    def _spec_for(self, mode: CacheMode) -> LatentSpec:
        """The latent is both key and value, so it takes the finer of the two."""
        return replace(self._paged, bits=max(mode.key_bits, mode.value_bits))

    def _shard(self, sharder: Sharder) -> None:
        spec, index = self._paged, 2 if self._paged.query_rank else 0
        runs = sharder.heads(spec.heads, spec.heads, spec.value_dim, max(each.format.block for each in self.linears))
        self._heads, query = runs[sharder.rank], self.linears[index]
        self.linears[index] = query.cut(Cut(range(query.layer.in_features), features_of(self._heads, spec.query_dim)))
        values = tuple(features_of(run, spec.value_dim) for run in runs)
        self.linears[-1], self._sharding = cut_output(self.linears[-1], values, sharder, "attention")
        self._paged = replace(spec, heads=len(self._heads))


def _attending(spec: LatentSpec, work: Workload) -> Footprint:
    """The temporaries between the queries and the values."""
    costs, absorbed = work.costs, spec.heads * (spec.stored_dim + spec.stored_rank) * work.costs.item
    if costs.on_cpu_backend:  # and the partial results of split contexts, with 32 heads each
        partials = CPU_SPLIT_BLOCKS * 32 * 4 * (2 + spec.stored_rank)
        return work.activations(absorbed) + Footprint(scratch=partials, scratch_per_position=partials // CPU_SPAN)
    if not costs.fused:  # which computes in twice the precision, and widens the weights too
        up = 2 * costs.item * spec.heads * (spec.plain_dim + spec.value_dim) * spec.stored_rank
        context = Footprint(scratch=up, scratch_per_position=6 * spec.stored_dim * costs.item + _MASK_BYTES)
        return work.activations(8 * absorbed + 8 * spec.heads * spec.query_dim * costs.item) + context

    def absorbing(rows: int) -> int:
        """Each row of a draft has as many splits as a lone row."""
        splits = min(rows, ALIKE_ROWS) * spec.most_programs * min(spec.heads, 32) + rows * spec.heads
        return rows * absorbed + splits * (2 * spec.stored_rank + 4)

    most = max(absorbing(work.sequences), absorbing(min(work.rows, ABSORBED_ROWS)))
    expanding = work.rows * spec.heads * 16 * max(spec.query_dim, spec.value_dim)  # queries, partly in float32
    return Footprint(
        scratch=max(most, expanding),
        scratch_per_position=2 * spec.stored_dim,
        unpacked=Unpacked(2 * (spec.query_dim + spec.value_dim), spec.heads, UNPACKED_BYTES),
        graph_scratch=absorbing(work.sequences) if costs.on_gpu else 0,
    )
