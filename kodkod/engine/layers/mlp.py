"""The gated (SwiGLU or GeGLU) feed-forward layer."""

from dataclasses import dataclass

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, Features
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.interface import Layer, LoadTarget, StoredLayer, Workload
from kodkod.engine.sharding.exchange import summed
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.projection import Product
from kodkod.models.specs import MlpSpec


@dataclass(frozen=True, kw_only=True)
class Mlp(Layer):
    """A loaded MLP, whose `entry` is the gate and up matrices, and whose `output` is the down matrix."""

    activation: Activation

    def __call__(self, entry: Product) -> Product:
        return self.join(self.kernels.swiglu(entry, self.output, self.activation))


class StoredMlp(StoredLayer[Mlp]):
    def __init__(self, checkpoint: Checkpoint, spec: MlpSpec, sharder: Sharder, whole: object = None) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        self._activation = spec.activation
        if sharder.ranks > 1:
            self.linears = _sharded(self.linears, sharder)

    def footprint(self, work: Workload) -> Footprint:
        # Gate, up and their product. The reference computes that in twice the precision, with three temporaries.
        row = (3 if work.costs.fused else 10) * self.linears[1].shape[1] * work.costs.item
        return work.activations(row) + work.projections(self.linears[:2], self.linears[2:])

    def load(self, target: LoadTarget) -> Mlp:
        entry, down = (load_projection(group, target.kernels) for group in (self.linears[:2], self.linears[2:]))
        join = summed(target.collectives)
        return Mlp(kernels=target.kernels, entry=entry, output=down, join=join, activation=self._activation)


def _sharded(linears: list[StoredLinear], sharder: Sharder) -> list[StoredLinear]:
    """Cuts gate, up and down to a rank's inner features. Any features will do, so where `down` is permuted, they are
    picked to suit it, and nothing has to be permuted between the ranks."""
    gate, up, down = linears
    best, least = max(each.format.block for each in linears), max(each.format.input_unit for each in linears)
    runs = sharder.features("MLP", down.layer.in_features, best, least)
    inner: Features = runs[sharder.rank]
    if down.permuted:
        inner = down.deal_inputs([len(run) for run in runs], sharder.rank)
    hidden = range(down.layer.out_features)
    entry = [linear.cut(Cut(hidden, inner)) for linear in (gate, up)]
    return [*entry, down.cut(Cut(inner, hidden, biased=sharder.rank == 0))]
