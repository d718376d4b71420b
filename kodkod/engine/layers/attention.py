"""Grouped-query self-attention over a paged cache."""

from dataclasses import dataclass, replace

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint, Unpacked
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, StoredLayer, TokenMixer, Workload
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.sharding.exchange import Collectives
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import AttentionSpec, Cache, HeadNorms, PagedStep
from kodkod.kernels.ops.costs import CAPPED_ROWS, MAX_KV_SPLITS, SPLIT_HEADS
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.kernels.reference.sdpa import UNPACKED_BYTES
from kodkod.models.specs import RopeSpec, SelfAttentionSpec
from kodkod.protocol.types import PAGE_SIZE, CacheMode
from kodkod.system.units import MB, ceil_div

_GATE_LAUNCHES = 8  # the standard way
_MASK_BYTES = 4096  # for each position, when prefill builds a mask for a few hundred queries
_SPLIT_SUMS = 24 * MB  # partial sums of a decode step, which splits its contexts enough to fill the largest card
_TILE_COPIES = 4 * MB  # fused attention's, of the KV tiles that a draft appends to


@dataclass(frozen=True)
class HeadShard:
    """A rank's KV heads. Another rank may hold some of them too, for other queries."""

    collectives: Collectives
    own: range
    total: int

    def add_up(self, x: Tensor) -> Tensor:
        """The sum of each row of x [own heads, width] over the ranks that hold its head."""
        whole, rows = x.new_zeros(self.total, x.shape[1]), slice(self.own.start, self.own.stop)
        whole[rows] = x
        self.collectives.add_up(whole)
        return whole[rows]


@dataclass(frozen=True, kw_only=True)
class Attention(TokenMixer):
    """A loaded attention layer, whose `entry` projects to queries, keys and values."""

    cache: Cache
    rope: RopeSpec
    head_shard: HeadShard | None

    def cached(self) -> CachedTensors:
        return CachedTensors(by_page=self.cache.by_page(), windowed=self.cache.spec.window is not None)

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        return self.kernels.attend(self.cache, entry, step, then)


class StoredAttention(StoredLayer[Attention]):
    def __init__(self, checkpoint: Checkpoint, spec: SelfAttentionSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        if spec.needs_bias:
            for matrix in (spec.query, spec.key, spec.value):
                checkpoint.info(f"{matrix.name}.bias")
        self._sharding, self.launches = OutputSharding(), _GATE_LAUNCHES if spec.gated else 0
        heads, kv_heads = range(spec.heads), range(spec.kv_heads)
        if sharder.ranks > 1:
            heads, kv_heads = self._shard(spec, sharder)
        self._spec, self._kv_heads = spec, (kv_heads, spec.kv_heads)
        norms = zip(spec.norms, (spec.heads, spec.kv_heads), (heads, kv_heads), strict=False)
        self._norms = [StoredNorm(checkpoint, norm, total, kept) for norm, total, kept in norms]
        self._paged = AttentionSpec(
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            key_bits=16,
            value_bits=16,
            page_size=PAGE_SIZE,
            key_bias=f"{spec.key.name}.bias" in checkpoint,
            softcap=spec.softcap,
            halved=_halved(spec.rope),
            gated=spec.gated,
        )

    def footprint(self, work: Workload) -> Footprint:
        paged, costs = self._spec_for(work.mode), work.costs
        # Queries, keys and values as projected and as rotated; the output by sequence and joined.
        values = paged.stored_dim * (paged.heads + paged.kv_heads) * (4 if costs.fused else 14)
        values += 2 * paged.heads * max(paged.term_counts, default=0)  # the queries' coefficients
        values += 8 * paged.heads * paged.head_dim if self._spec.gated else 0
        row = (values + self._sharding.row_values) * costs.item
        # Prefill unpacks one sequence's keys and values. The reference does so, and all else, in twice the precision.
        head = paged.stored_dim * (2 if costs.fused else 6) * costs.item
        by_heads = costs.fused and not costs.on_cpu_backend
        masked = paged.window is not None or not costs.on_gpu
        position = (0 if by_heads else paged.kv_heads * head) + (_MASK_BYTES if masked else 0)
        if paged.softcap is not None or paged.sinks:  # scores, their softmax, and that narrowed
            position += (CAPPED_ROWS * paged.heads * 5 + paged.kv_heads * paged.stored_dim * 2) * costs.item
        if costs.on_cpu_backend:  # this backend holds only the partial sums of a split context
            position = SPLIT_HEADS * paged.heads // paged.kv_heads * (paged.stored_dim + 16) // 8
        # Each row of a draft has as many splits as a lone row.
        lone_sums = min(work.sequences, ALIKE_ROWS) * paged.heads * MAX_KV_SPLITS * 4 * (paged.stored_dim + 2)
        own = Footprint(
            weights=sum(norm.nbytes for norm in self._norms),
            page=paged.page_bytes,
            windowed=paged.window is not None,
            scratch_per_position=position,
            unpacked=Unpacked(head, paged.kv_heads, UNPACKED_BYTES) if by_heads else None,
            buffers=paged.calibration_bytes,
            graph_scratch=max(_SPLIT_SUMS, lone_sums + _TILE_COPIES) if costs.on_gpu else 0,
        )
        return own + work.activations(row) + work.projections(self.linears[:3], self.linears[3:])

    def load(self, target: LoadTarget) -> Attention:
        kernels, caches, collectives, spec = target.kernels, target.caches, target.collectives, self._spec
        norms = None
        if self._norms:
            query_norm, key_norm = self._norms
            norms = HeadNorms(query_norm.read(kernels.device), key_norm.read(kernels.device), query_norm.eps)
        pages, (join_heads, join) = caches.pages(spec.window is not None), self._sharding.joins(collectives)
        return Attention(
            kernels=kernels,
            entry=load_projection(self.linears[:3], kernels),
            output=load_projection(self.linears[3:], kernels),
            join=join,
            join_heads=join_heads,
            cache=kernels.attention(self._spec_for(caches.mode), pages, caches.tables.of(spec.rope), norms),
            rope=spec.rope,
            head_shard=None if collectives is None else HeadShard(collectives, *self._kv_heads),
        )

    def _spec_for(self, mode: CacheMode) -> AttentionSpec:
        return replace(self._paged, key_bits=mode.key_bits, value_bits=mode.value_bits)

    def _shard(self, spec: SelfAttentionSpec, sharder: Sharder) -> tuple[range, range]:
        """Cuts the matrices to this rank's heads. Returns its query heads and its KV heads."""
        rank, dim, group = sharder.rank, spec.head_dim, spec.heads // spec.kv_heads
        runs = sharder.heads(spec.heads, spec.kv_heads, dim, max(each.format.block for each in self.linears))
        kv_heads = range(runs[rank].start // group, ceil_div(runs[rank].stop, group))
        features = tuple(features_of(run, dim) for run in runs)
        hidden, keys = range(spec.output.out_features), features_of(kv_heads, dim)
        output, self._sharding = cut_output(self.linears[3], features, sharder, "attention")
        width = 2 if spec.gated else 1  # each query is followed by its gate
        cuts = Cut(hidden, features_of(runs[rank], width * dim)), Cut(hidden, keys), Cut(hidden, keys)
        self.linears = [*map(StoredLinear.cut, self.linears[:3], cuts), output]
        return runs[rank], kv_heads


def _halved(rope: RopeSpec) -> int | None:
    if rope.interleaved:
        return 0
    return len(rope.frequencies) if 0 < len(rope.frequencies) < rope.pairs else None
