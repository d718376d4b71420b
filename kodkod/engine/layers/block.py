"""One decoder block: a token mixer, then an MLP or experts, each behind a norm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.layers.absent import NoLayer, StoredNoLayer
from kodkod.engine.layers.attention import StoredAttention
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, StoredLayer, TokenMixer, Workload
from kodkod.engine.layers.latent import StoredLatent
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.layers.moe import Moe, StoredMoe
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.recurrent.delta_net import StoredDeltaNet
from kodkod.engine.layers.recurrent.mamba import StoredMamba
from kodkod.engine.layers.streams.sparse import StoredSparseAttention
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.exchange import alone
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.projection import Identity, Normed, Product, Ready, Residual, RmsNorm
from kodkod.models.latent import LatentAttentionSpec
from kodkod.models.mamba import MambaSpec
from kodkod.models.specs import Absent, BlockSpec, DeltaNetSpec, MlpSpec, MoeSpec, SelfAttentionSpec
from kodkod.models.streams import SparseAttentionSpec

LAYERS: dict[type, Callable[[Checkpoint, Any, Sharder, Any], StoredLayer[Any]]] = {
    Absent: StoredNoLayer,
    SelfAttentionSpec: StoredAttention,
    SparseAttentionSpec: StoredSparseAttention,
    DeltaNetSpec: StoredDeltaNet,
    LatentAttentionSpec: StoredLatent,
    MambaSpec: StoredMamba,
    MlpSpec: StoredMlp,
    MoeSpec: StoredMoe,
}

_LAUNCHES, _SHARDED_LAUNCHES = 10, 24  # the most kernel launches of a block's decode step
_MEAN_BYTES = 8192  # for each row, of the partial means of the LayerNorms in flight
NODE_BYTES = 8192  # an allowance for what the driver keeps of each launch in a graph


UNPROJECTED = Identity()


@dataclass(frozen=True)
class BlockInputs:
    """What a family's own kind of block may read beside the residual."""

    tokens: Tensor  # int32 [T]. Valid only for a block that says `reads_tokens`
    per_layer: Tensor | None = None  # float32 [T, width]: see `PerLayerInputsSpec`


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: TokenMixer
    mlp_norm: Norm  # it lags if the halves are parallel
    mlp: Mlp | Moe | NoLayer
    result_norms: tuple[RmsNorm, ...] = ()  # post-norms of attention and of the MLP, if the family has them
    reads_tokens: ClassVar[bool] = False

    @property
    def windowed(self) -> bool:
        return self.attention.windowed

    @property
    def kind(self) -> tuple[object, ...]:
        """A key that is equal for blocks that take about the same memory in a step."""
        return type(self), self.attention.kind, self.windowed, self.mlp.kind

    def __call__(
        self, residual: Residual, delta: Product | None, step: PagedStep, inputs: BlockInputs | None = None
    ) -> tuple[Residual, Product | None]:
        """Runs the block on the hidden state residual + delta. The next norm adds the two, which saves a launch."""
        if not isinstance(self.attention, NoLayer):
            residual, entry = self.attention_norm(residual, delta, self.attention.entry)
            delta = self._normed(self.attention(entry, step), 0)
        if isinstance(self.mlp, NoLayer):
            return residual, delta
        residual, entry = self.mlp_norm(residual, delta, self.mlp.entry)
        return residual, self._normed(self.mlp(entry), 1)

    def chain_of_products(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Work to time: a dense MLP and then attention's first product, as they follow each other between two blocks.
        It touches no cache and calls no collective."""
        residual, delta = Residual(hidden), None
        if isinstance(self.mlp, Mlp):
            residual, entry = self.mlp_norm(residual, None, self.mlp.entry)
            own = replace(self.mlp, join=alone)(entry)
            delta = self._normed(own if self.mlp.join is alone else Ready(own.values()), 1)
        return self.attention_norm(residual, delta, self.attention.entry)[1].values()

    def cached(self) -> list[CachedTensors]:
        """All that the block keeps for a page or for a snapshot."""
        return [self.attention.cached()]

    def with_kernels(self, kernels: Kernels) -> Self:
        """A copy in which every layer and norm uses these kernels."""
        parts = {name: part for name, part in vars(self).items() if hasattr(part, "with_kernels")}
        return replace(self, **{name: part.with_kernels(kernels) for name, part in parts.items()})

    def _normed(self, result: Product, half: int) -> Product:
        return Normed(result, self.result_norms[half]) if self.result_norms else result


class StoredBlock:
    def __init__(
        self, checkpoint: Checkpoint, spec: BlockSpec, sharder: Sharder, whole: "StoredBlock | None" = None
    ) -> None:
        self._spec = spec
        norms = spec.attention_norm, spec.mlp_norm, *(spec.result_norms or ())
        self._norms = [StoredNorm(checkpoint, norm) for norm in norms]
        assert not spec.parallel or len({(norm.eps, norm.centred) for norm in norms[:2]}) == 1
        self.attention: StoredLayer[Any] = LAYERS[type(spec.attention)](
            checkpoint, spec.attention, sharder, whole and whole.attention
        )
        self.mlp: StoredLayer[Any] = LAYERS[type(spec.mlp)](checkpoint, spec.mlp, sharder, whole and whole.mlp)
        self.linears = self.attention.linears + self.mlp.linears
        usual = _LAUNCHES if sharder.ranks == 1 else _SHARDED_LAUNCHES
        self.launches = usual + self.attention.launches + self.mlp.launches

    @property
    def kind(self) -> tuple[object, ...]:
        """A key that is equal for blocks that run the same kernel variants, or nearly."""
        matrices = frozenset((each.format.name, each.shape, each.format.rate(each.layer)) for each in self.linears)
        halves = type(self.attention), self._spec.attention.window is not None, type(self.mlp)
        return type(self), *halves, len(self.attention.linears), matrices

    @property
    def step_bytes(self) -> float:
        """The bytes of the files' matrices that one token goes through, on average."""
        mlp = self._spec.mlp
        experts = {matrix.name for each in mlp.experts or () for matrix in each.matrices}
        share = mlp.active / len(mlp.experts) if isinstance(mlp, MoeSpec) else 1
        return sum(each.stored_bytes * (share if each.layer.name in experts else 1) for each in self.linears)

    def footprint(self, work: Workload) -> Footprint:
        # Four residuals (the segment's, the block's, and each norm's) and four activations beside them.
        row = 4 * self._spec.attention_norm.width * (4 + work.costs.item * (1 if work.costs.fused else 3))
        nodes = self.launches * len(bucket_sizes(work.sequences)) if work.costs.on_gpu else 0
        weights = sum(norm.nbytes for norm in self._norms)
        if self._defers_means(work.costs):
            weights += 4 * sum(each.shape[1] for each in self.attention.linears[:-1])
            row += _MEAN_BYTES
        own = Footprint(weights=weights, graph=nodes * NODE_BYTES)
        return own + work.activations(row) + self.attention.footprint(work).then(self.mlp.footprint(work))

    def load(self, target: LoadTarget) -> Block:
        attention, mlp = self.attention.load(target), self.mlp.load(target)
        before, between, *results = self._norms
        result_norms = tuple(norm.weights(target.kernels.device) for norm in results)
        first, second = before.load(target.kernels), between.load(target.kernels)
        if self._defers_means(target.kernels.costs):
            first = first.before(attention.entry)
        return Block(first, attention, second.lagging() if self._spec.parallel else second, mlp, result_norms)

    def _defers_means(self, costs: Costs) -> bool:
        return self._spec.attention_norm.centred and costs.on_gpu and costs.fused
