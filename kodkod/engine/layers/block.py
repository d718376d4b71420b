"""One decoder block: attention, then the MLP, each behind a norm."""

from dataclasses import dataclass

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.layers.attention import Attention, StoredAttention
from kodkod.engine.layers.mlp import Mlp, StoredMlp
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.specs import BlockSpec
from kodkod.engine.placement import Footprint
from kodkod.engine.types import CacheMode
from kodkod.kernels.paged import PagedStep, Rotary
from kodkod.kernels.projection import Product, Residual
from kodkod.kernels.tiers import Kernels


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
    def __init__(self, checkpoint: Checkpoint, spec: BlockSpec, cache_mode: CacheMode) -> None:
        self._hidden = spec.attention_norm.width
        self._attention_norm = StoredNorm(checkpoint, spec.attention_norm)
        self._attention = StoredAttention(checkpoint, spec.attention, cache_mode)
        self._mlp_norm = StoredNorm(checkpoint, spec.mlp_norm)
        self._mlp = StoredMlp(checkpoint, spec.mlp)
        self.formats = {linear.format for linear in self._attention.linears + self._mlp.linears}

    def footprint(self, kernels: Kernels, rows: int) -> Footprint:
        attention, mlp = self._attention.footprint(kernels, rows), self._mlp.footprint(kernels, rows)
        # Four residuals (the segment's, the block's, and each norm's) and four activations beside them.
        stream = 4 * rows * self._hidden * (4 + kernels.dtype.itemsize)
        return Footprint(
            weights=attention.weights + mlp.weights + self._attention_norm.nbytes + self._mlp_norm.nbytes,
            page=attention.page,
            scratch=stream + max(attention.scratch, mlp.scratch),
            scratch_per_position=attention.scratch_per_position,
        )

    def load(self, kernels: Kernels, pages: int, rotary: Rotary) -> Block:
        return Block(
            self._attention_norm.load(kernels),
            self._attention.load(kernels, pages, rotary),
            self._mlp_norm.load(kernels),
            self._mlp.load(kernels),
        )
