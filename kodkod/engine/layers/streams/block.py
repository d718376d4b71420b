"""A block whose residual has several streams."""

from dataclasses import dataclass, replace

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.layers.absent import NoLayer
from kodkod.engine.layers.block import Block, BlockInputs, StoredBlock
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, Workload
from kodkod.engine.layers.mlp import Mlp
from kodkod.engine.layers.streams import mixer, ngrams
from kodkod.engine.layers.streams.mixer import MixingNorm, StoredMixingNorm
from kodkod.engine.layers.streams.ngrams import Ngrams, StoredNgrams
from kodkod.engine.sharding.exchange import alone
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Product, Residual
from kodkod.kernels.ops.streams import Injected, MixedResidual
from kodkod.models.streams import StreamBlockSpec


@dataclass(frozen=True)
class StreamBlock(Block):
    attention_norm: MixingNorm
    mlp_norm: MixingNorm

    def __call__(
        self, residual: Residual, delta: Product | None, step: PagedStep, inputs: BlockInputs | None = None
    ) -> tuple[Residual, Product | None]:
        mixed, entry = self.attention_norm(residual, delta, self.attention.entry)
        mixed, entry = self.mlp_norm(mixed, _injected(self.attention(entry, step), mixed), self.mlp.entry)
        assert not isinstance(self.mlp, NoLayer)
        return mixed, _injected(self.mlp(entry), mixed)

    def chain_of_products(self, hidden: Tensor) -> tuple[Tensor, ...]:
        residual, delta = Residual(hidden), None
        if isinstance(self.mlp, Mlp):
            residual, entry = self.mlp_norm(residual, None, self.mlp.entry)
            delta = _injected(replace(self.mlp, join=alone)(entry), residual)
        return self.attention_norm(residual, delta, self.attention.entry)[1].values()


@dataclass(frozen=True, kw_only=True)
class NgramBlock(StreamBlock):
    ngrams: Ngrams

    reads_tokens = True

    def __call__(
        self, residual: Residual, delta: Product | None, step: PagedStep, inputs: BlockInputs | None = None
    ) -> tuple[Residual, Product | None]:
        assert inputs is not None
        total = residual.total if delta is None else residual.total + delta.values()[0]
        return super().__call__(Residual(self.ngrams(total, inputs.tokens, step)), None, step)

    def cached(self) -> list[CachedTensors]:
        return [*super().cached(), self.ngrams.cached()]


def _injected(result: Product, mixed: MixedResidual) -> Injected:
    assert mixed.gains is not None
    return Injected(result, mixed.gains)


class StoredStreamBlock(StoredBlock):
    def __init__(
        self, checkpoint: Checkpoint, spec: StreamBlockSpec, sharder: Sharder, whole: StoredBlock | None = None
    ) -> None:
        super().__init__(checkpoint, spec, sharder, whole)
        self._mixers = [StoredMixingNorm(checkpoint, each) for each in (spec.attention_norm, spec.mlp_norm)]
        self._ngrams = None if spec.ngrams is None else StoredNgrams(checkpoint, spec.ngrams)
        self.launches += 2 * mixer.LAUNCHES + (ngrams.LAUNCHES if self._ngrams else 0)

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, self._ngrams is None

    @property
    def step_bytes(self) -> float:
        parts = (part for part in (*self._mixers, self._ngrams) if part)
        return super().step_bytes + sum(linear.stored_bytes for part in parts for linear in part.linears)

    def footprint(self, work: Workload) -> Footprint:
        before, between = (each.footprint(work) for each in self._mixers)
        added = before.then(between).then(self._ngrams.footprint(work) if self._ngrams else Footprint())
        return super().footprint(work) + added

    def load(self, target: LoadTarget) -> StreamBlock:
        before, between = (each.load(target.kernels) for each in self._mixers)
        halves = before, self.attention.load(target), between, self.mlp.load(target)
        return StreamBlock(*halves) if self._ngrams is None else NgramBlock(*halves, ngrams=self._ngrams.load(target))
