"""One decoder block: attention or a delta-net, then an MLP or experts, each behind a norm."""

from dataclasses import dataclass

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Context, Footprint
from kodkod.engine.layers.attention import Attention, StoredAttention
from kodkod.engine.layers.delta_net import DeltaNet, StoredDeltaNet
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.layers.moe import Moe, StoredMoe
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.exchange import Collectives
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.projection import Normed, Product, Residual, RmsNorm
from kodkod.models.specs import BlockSpec, DeltaNetSpec, MoeSpec
from kodkod.protocol.types import CacheMode, Pools

_LAUNCHES, _SHARED_LAUNCHES = 10, 24  # of a decode step at most, alone and with other ranks
_GATE_LAUNCHES, _EXPERT_LAUNCHES = 8, 14  # on top of those
_NODE_BYTES = 8192  # an allowance for what the driver keeps of each launch in a graph


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention | DeltaNet
    mlp_norm: Norm
    mlp: Mlp | Moe
    result_norms: tuple[RmsNorm, ...] = ()  # of each half, if it has them

    @property
    def windowed(self) -> bool:
        return isinstance(self.attention, Attention) and self.attention.cache.spec.window is not None

    def __call__(self, residual: Residual, delta: Product | None, step: PagedStep) -> tuple[Residual, Product]:
        """The hidden state is residual + delta. The next norm adds them, which saves a launch."""
        residual, entry = self.attention_norm(residual, delta, self.attention.entry)
        residual, entry = self.mlp_norm(residual, self._normed(self.attention(entry, step), 0), self.mlp.entry)
        return residual, self._normed(self.mlp(entry), 1)

    def _normed(self, result: Product, half: int) -> Product:
        return Normed(result, self.result_norms[half]) if self.result_norms else result


@dataclass(frozen=True)
class CachePlan:
    """What each block makes its cache from."""

    mode: CacheMode
    context: Context
    pools: Pools
    tables: RotaryTables
    most_pages: int | None = None

    def pages(self, windowed: bool) -> int:
        pages = self.context.pages_of(self.pools, windowed)
        return min(pages, self.most_pages or pages)


class StoredBlock:
    def __init__(
        self, checkpoint: Checkpoint, spec: BlockSpec, sharder: Sharder, whole: "StoredBlock | None" = None
    ) -> None:
        self._hidden = spec.attention_norm.width
        self._norms = [
            StoredNorm(checkpoint, n) for n in (spec.attention_norm, spec.mlp_norm, *(spec.result_norms or ()))
        ]
        self._launches = _LAUNCHES if sharder.ranks == 1 else _SHARED_LAUNCHES
        self._attention: StoredAttention | StoredDeltaNet
        if isinstance(spec.attention, DeltaNetSpec):
            self._attention, self._windowed = StoredDeltaNet(checkpoint, spec.attention, sharder), False
        else:
            self._attention = StoredAttention(checkpoint, spec.attention, sharder)
            self._windowed = spec.attention.window is not None
            self._launches += _GATE_LAUNCHES * spec.attention.gated
        self.mlp: StoredMlp | StoredMoe
        if isinstance(spec.mlp, MoeSpec):
            known = whole.mlp if whole is not None and isinstance(whole.mlp, StoredMoe) else None
            self.mlp = StoredMoe(checkpoint, spec.mlp, sharder, known)
            self._launches += _EXPERT_LAUNCHES
        else:
            self.mlp = StoredMlp(checkpoint, spec.mlp, sharder)
        self.linears = self._attention.linears + self.mlp.linears

    @property
    def kind(self) -> tuple[object, ...]:
        """Blocks of one kind run the same kernel variants, or nearly."""
        matrices = frozenset((each.format.name, each.shape, each.format.rate(each.layer)) for each in self.linears)
        return type(self._attention), self._windowed, type(self.mlp), matrices

    def footprint(self, costs: Costs, mode: CacheMode, rows: int, sequences: int, offloaded: bool) -> Footprint:
        """Without its experts, if they are `offloaded`."""
        if isinstance(self._attention, StoredDeltaNet):
            attention = self._attention.footprint(costs, rows, sequences)
        else:
            attention = self._attention.footprint(costs, mode, rows, sequences)
        if isinstance(self.mlp, StoredMoe):
            mlp = self.mlp.footprint(costs, rows, sequences, offloaded)
        else:
            mlp = self.mlp.footprint(costs, rows, sequences)
        # Four residuals (the segment's, the block's, and each norm's) and four activations beside them.
        stream = 4 * self._hidden * (4 + costs.item * (1 if costs.fused else 3))
        return Footprint(
            weights=attention.weights + mlp.weights + sum(norm.nbytes for norm in self._norms),
            page=attention.page,
            scratch=rows * stream + max(attention.scratch, mlp.scratch),
            scratch_per_position=attention.scratch_per_position,
            loading=max(attention.loading, mlp.loading),
            buffers=attention.buffers + mlp.buffers,
            graph=self._launches * _NODE_BYTES * len(bucket_sizes(sequences)) * costs.on_gpu + mlp.graph,
            graph_scratch=sequences * stream + attention.graph_scratch + mlp.graph_scratch,
            windowed=self._windowed,
            state=attention.state,
        )

    def load(
        self, kernels: Kernels, plan: CachePlan, collectives: Collectives | None, offload: Kernels | None
    ) -> Block:
        """With `offload`, its experts are on those kernels of the CPU."""
        attention: Attention | DeltaNet
        if isinstance(self._attention, StoredDeltaNet):
            attention = self._attention.load(kernels, plan.pools.states, collectives)
        else:
            attention = self._attention.load(kernels, plan.mode, plan.pages(self._windowed), plan.tables, collectives)
        mlp = (
            self.mlp.load(kernels, collectives, offload)
            if isinstance(self.mlp, StoredMoe)
            else self.mlp.load(kernels, collectives)
        )
        before, between, *results = self._norms
        result_norms = tuple(norm.weights(kernels.device) for norm in results)
        return Block(before.load(kernels), attention, between.load(kernels), mlp, result_norms)
