"""What stands for the half that a block lacks. The block never runs it."""

from dataclasses import dataclass

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, StoredLayer, TokenMixer, Workload
from kodkod.engine.sharding.exchange import alone
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Identity, Product, Projection
from kodkod.models.specs import Absent


@dataclass(frozen=True, kw_only=True)
class NoLayer(TokenMixer):
    @property
    def reads_bounds(self) -> bool:
        return True

    def cached(self) -> CachedTensors:
        return CachedTensors()

    def _mix(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        raise AssertionError("a block skips the half that it lacks")


class StoredNoLayer(StoredLayer[NoLayer]):
    def __init__(self, checkpoint: Checkpoint, spec: Absent, sharder: Sharder, whole: object = None) -> None:
        self.linears = []

    def footprint(self, work: Workload) -> Footprint:
        return Footprint()

    def load(self, target: LoadTarget) -> NoLayer:
        return NoLayer(kernels=target.kernels, entry=Identity(), output=Identity(), join=alone, join_heads=None)
