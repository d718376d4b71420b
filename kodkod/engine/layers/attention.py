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
from kodkod.engine.layers.norm import StoredNorm, StoredPlain, StoredWideNorm, WideNorm
from kodkod.engine.sharding.exchange import Collectives
from kodkod.engine.sharding.output_shards import OutputSharding, cut_output
from kodkod.engine.sharding.shards import Sharder, features_of
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.attention import AttentionSpec, Cache, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.costs import CAPPED_ROWS, MAX_KV_SPLITS, SPLIT_HEADS
from kodkod.kernels.ops.projection import Both, Product, Projection, Ready
from kodkod.kernels.reference.sdpa import UNPACKED_BYTES
from kodkod.models.specs import RopeSpec, SelfAttentionSpec
from kodkod.protocol.types import PAGE_SIZE, CacheMode
from kodkod.system.units import MB, ceil_div

_GATE_LAUNCHES = 8  # the standard way
_WIDE_NORM_LAUNCHES = 24  # between ranks
_MASK_BYTES = 4096  # for each position, when prefill builds a mask for a few hundred queries
_SHORT_WINDOW = 1024  # a longer one may exceed the context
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

    reader: Cache | None = None  # in place of `cache`, if the layer reads an earlier one's
    rope: RopeSpec
    head_shard: HeadShard | None
    wide_norms: tuple[WideNorm, ...] = ()  # of the queries and the keys
    gated: bool = False  # `entry` ends in a matrix of gates

    @property
    def attender(self) -> Cache:
        cache = self.cache or self.reader
        assert isinstance(cache, Cache)
        return cache

    @property
    def windowed(self) -> bool:
        return self.attender.spec.window is not None

    @property
    def reads_bounds(self) -> bool:
        # Graphs for prompts are timed on one rank alone, where a norm's collective would never end.
        return self.attender.reads_bounds and not (self.wide_norms and self.head_shard)

    def cached(self) -> CachedTensors:
        return CachedTensors(by_page=() if self.cache is None else self.cache.by_page(), windowed=self.windowed)

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        gates = None
        if self.gated:
            entry, gates = _without_gates(entry)
        if self.wide_norms:
            q, k, v = entry.values()
            entry = Ready((self.wide_norms[0](q, self.kernels), self.wide_norms[1](k, self.kernels), v))
        if gates is None:
            return self.kernels.attend(self.attender, entry, step, then)
        (heads,) = self.kernels.attend(self.attender, entry, step, self._unprojected).values()
        return self.kernels.swiglu(Ready((gates, heads)), then, "sigmoid")


@dataclass(frozen=True, eq=False)
class _WithGates:
    """A projection takes three matrices at most, so the gates have one of their own."""

    qkv: Projection
    gates: Projection

    def start(self, x: Tensor) -> Product:
        return Both(self.qkv.start(x), self.gates.start(x))


def _without_gates(entry: Product) -> tuple[Product, Tensor]:
    if isinstance(entry, Both):
        return entry.main, entry.other.values()[0]
    *qkv, gates = entry.values()  # as an adapter leaves them
    return Ready(tuple(qkv)), gates


class StoredAttention(StoredLayer[Attention]):
    def __init__(self, checkpoint: Checkpoint, spec: SelfAttentionSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        if spec.needs_bias:
            for matrix in spec.qkv:
                checkpoint.info(f"{matrix.name}.bias")
        self._sharding, self.launches = OutputSharding(), _GATE_LAUNCHES if spec.gated or spec.gate else 0
        self.launches += _WIDE_NORM_LAUNCHES if spec.normed_together else 0
        heads, kv_heads, holders = range(spec.heads), range(spec.kv_heads), 1
        if sharder.ranks > 1:
            heads, kv_heads, holders = self._shard(spec, sharder)
        self._spec, self._kv_heads = spec, (kv_heads, spec.kv_heads)
        self._sinks = None if spec.sinks is None else StoredPlain(checkpoint, spec.sinks, (spec.heads,), heads)
        norms = zip(spec.norms, (spec.heads, spec.kv_heads), (heads, kv_heads), (1, holders), strict=False)
        self._norms: list[StoredNorm] = []
        self._wide_norms: list[StoredWideNorm] = []
        for norm, total, kept, copies in norms:
            if spec.normed_together:
                self._wide_norms.append(StoredWideNorm(checkpoint, norm, features_of(kept, spec.head_dim), copies))
            else:
                self._norms.append(StoredNorm(checkpoint, norm, total, kept))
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
            sinks=spec.sinks is not None,
            projected=len(spec.qkv),
            value_eps=spec.value_eps,
            centred=any(norm.centred for norm in spec.norms),
            lends=spec.lends,
        )

    def footprint(self, work: Workload) -> Footprint:
        paged, costs = self._spec_for(work.mode), work.costs
        # Queries, keys and values as projected and as rotated; the output by sequence and joined.
        values = paged.stored_dim * (paged.heads + paged.kv_heads) * (4 if costs.fused else 14)
        values += 2 * paged.heads * max(paged.term_counts, default=0)  # the queries' coefficients
        values += 8 * paged.heads * paged.head_dim if self._spec.gated or self._spec.gate else 0
        values += 10 * sum(paged.widths[:2]) if self._wide_norms else 0
        row = (values + self._sharding.row_values) * costs.item
        # Prefill unpacks one sequence's keys and values. The reference does so, and all else, in twice the precision.
        head = paged.stored_dim * (2 if costs.fused else 6) * costs.item
        by_heads = costs.fused and not costs.on_cpu_backend
        masked = paged.window is not None or not costs.on_gpu
        position = (0 if by_heads else paged.kv_heads * head) + (_MASK_BYTES if masked else 0)
        written_out = 0
        if paged.sinks and costs.on_gpu and paged.softcap is None and paged.window is None:
            position += paged.kv_heads * head * (paged.stored_dim + 8) // paged.stored_dim  # a wider copy
            row += 3 * paged.heads * (paged.stored_dim + 8) * costs.item
        elif paged.softcap is not None or paged.sinks:  # scores, their softmax, and that narrowed
            each = (CAPPED_ROWS * paged.heads * 5 + paged.kv_heads * paged.stored_dim * 2) * costs.item
            if paged.window is None or paged.window > _SHORT_WINDOW:
                position += each
            elif not costs.on_cpu_backend:
                written_out = each * (paged.window + CAPPED_ROWS)
        if costs.on_cpu_backend:  # this backend holds only the partial sums of a split context
            position = SPLIT_HEADS * paged.heads // paged.kv_heads * (paged.stored_dim + 16) // 8
        # Each row of a draft has as many splits as a lone row.
        lone_sums = min(work.sequences, ALIKE_ROWS) * paged.heads * MAX_KV_SPLITS * 4 * (paged.stored_dim + 2)
        own = Footprint(
            weights=sum(each.nbytes for each in (*self._norms, *self._wide_norms, self._sinks) if each),
            page=0 if self._spec.borrows else paged.page_bytes,
            windowed=paged.window is not None,
            scratch=written_out,
            scratch_per_position=position,
            unpacked=Unpacked(head, paged.kv_heads, UNPACKED_BYTES) if by_heads else None,
            buffers=paged.calibration_bytes,
            graph_scratch=max(_SPLIT_SUMS, lone_sums + _TILE_COPIES) if costs.on_gpu else 0,
        )
        return own + work.activations(row) + work.projections(*self._groups)

    def load(self, target: LoadTarget) -> Attention:
        kernels, caches, collectives, spec = target.kernels, target.caches, target.collectives, self._spec
        norms = None
        if self._norms:
            query_norm, key_norm = self._norms
            norms = HeadNorms(query_norm.read(kernels.device), key_norm.read(kernels.device), query_norm.eps)
        entry, *gates, output = (load_projection(group, kernels) for group in self._groups)
        paged, rotary = self._spec_for(caches.mode), caches.tables.of(spec.rope)
        if spec.borrows:
            cache = kernels.attention_over(target.lent[spec.key.name], paged, rotary, norms)
        else:
            pages = caches.pages(spec.window is not None)
            cache = target.lent[spec.key.name] = self._cache(kernels, paged, pages, rotary, norms)
        if self._sinks is not None and cache.sinks is not None:
            cache.sinks.copy_(self._sinks.read(kernels.device))
        join_heads, join = self._sharding.joins(collectives)
        return Attention(
            kernels=kernels,
            entry=_WithGates(entry, *gates) if gates else entry,
            output=output,
            join=join,
            join_heads=join_heads,
            cache=None if spec.borrows else cache,
            reader=cache if spec.borrows else None,
            rope=spec.rope,
            head_shard=None if collectives is None else HeadShard(collectives, *self._kv_heads),
            wide_norms=tuple(norm.load(kernels.device, collectives) for norm in self._wide_norms),
            gated=bool(gates),
        )

    def _cache(
        self, kernels: Kernels, spec: AttentionSpec, pages: int, rotary: Rotary, norms: HeadNorms | None
    ) -> Cache:
        return kernels.attention(spec, pages, rotary, norms)

    @property
    def _groups(self) -> list[list[StoredLinear]]:
        """The matrices of each projection: queries, keys and values, any gates, and the output."""
        count = len(self._spec.qkv)
        return [self.linears[:count], *([each] for each in self.linears[count:])]

    def _spec_for(self, mode: CacheMode) -> AttentionSpec:
        return replace(self._paged, key_bits=mode.key_bits, value_bits=mode.value_bits)

    def _shard(self, spec: SelfAttentionSpec, sharder: Sharder) -> tuple[range, range, int]:
        """Cuts the matrices to this rank's heads. Returns its query heads, its KV heads, and the ranks with those."""
        rank, dim, group = sharder.rank, spec.head_dim, spec.heads // spec.kv_heads
        if not spec.borrows:
            block = max(each.format.block for each in self.linears)
            sharder.dealt[spec.key.name] = sharder.heads(spec.heads, spec.kv_heads, dim, block)
        runs = sharder.dealt[spec.key.name]
        kv_runs = [range(run.start // group, ceil_div(run.stop, group)) for run in runs]
        features = tuple(features_of(run, dim) for run in runs)
        hidden, keys = range(spec.output.out_features), features_of(kv_runs[rank], dim)
        output, self._sharding = cut_output(self.linears[-1], features, sharder, "attention")
        queries = features_of(runs[rank], (2 if spec.gated else 1) * dim)  # each query is followed by its gate
        outputs = [queries, *[keys] * (len(spec.qkv) - 1), *[features[rank]] * (spec.gate is not None)]
        entries = zip(self.linears[:-1], outputs, strict=True)
        self.linears = [*(linear.cut(Cut(hidden, own)) for linear, own in entries), output]
        return runs[rank], kv_runs[rank], kv_runs.count(kv_runs[rank])


def _halved(rope: RopeSpec) -> int | None:
    if rope.interleaved:
        return 0
    return len(rope.frequencies) if 0 < len(rope.frequencies) < rope.pairs else None
