"""One decoder block: attention, then the MLP, each behind a norm."""

from dataclasses import dataclass

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.layers.attention import Attention, StoredAttention
from kodkod.engine.layers.exchange import Peers
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.specs import BlockSpec
from kodkod.engine.placement import Footprint
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.shares import Divider
from kodkod.engine.types import CacheMode
from kodkod.kernels.costs import Costs
from kodkod.kernels.paged import PagedStep, Rotary
from kodkod.kernels.projection import Product, Residual
from kodkod.kernels.tiers import Kernels

_LAUNCHES, _SHARED_LAUNCHES = 10, 24  # of a decode step at most, alone and with other ranks
_NODE_BYTES = 8192  # an allowance for what the driver keeps of each launch in a graph


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, residual: Residual, delta: Product | None, step: PagedStep) -> tuple[Residual, Product]:
        """The hidden state is residual + delta. The next norm adds them, which saves a launch."""
        residual, entry = self.attention_norm(residual, delta, self.attention.entry)
        residual, entry = self.mlp_norm(residual, self.attention(entry, step), self.mlp.entry)
        return residual, self.mlp(entry)


class StoredBlock:
    def __init__(self, checkpoint: Checkpoint, spec: BlockSpec, divider: Divider) -> None:
        self._hidden = spec.attention_norm.width
        self._attention_norm = StoredNorm(checkpoint, spec.attention_norm)
        self._attention = StoredAttention(checkpoint, spec.attention, divider)
        self._mlp_norm = StoredNorm(checkpoint, spec.mlp_norm)
        self._mlp = StoredMlp(checkpoint, spec.mlp, divider)
        self._launches = _LAUNCHES if divider.ranks == 1 else _SHARED_LAUNCHES
        self.linears = self._attention.linears + self._mlp.linears

    def footprint(self, costs: Costs, mode: CacheMode, rows: int, sequences: int) -> Footprint:
        attention = self._attention.footprint(costs, mode, rows, sequences)
        mlp = self._mlp.footprint(costs, rows, sequences)
        # Four residuals (the segment's, the block's, and each norm's) and four activations beside them.
        stream = 4 * self._hidden * (4 + costs.item * (1 if costs.fused else 3))
        return Footprint(
            weights=attention.weights + mlp.weights + self._attention_norm.nbytes + self._mlp_norm.nbytes,
            page=attention.page,
            scratch=rows * stream + max(attention.scratch, mlp.scratch),
            scratch_per_position=attention.scratch_per_position,
            loading=max(attention.loading, mlp.loading),
            buffers=attention.buffers,
            graph=self._launches * _NODE_BYTES * len(bucket_sizes(sequences)) * costs.on_gpu,
            graph_scratch=sequences * stream + attention.graph_scratch + mlp.graph_scratch,
        )

    def load(self, kernels: Kernels, mode: CacheMode, pages: int, rotary: Rotary, peers: Peers | None) -> Block:
        return Block(
            self._attention_norm.load(kernels),
            self._attention.load(kernels, mode, pages, rotary, peers),
            self._mlp_norm.load(kernels),
            self._mlp.load(kernels, peers),
        )
