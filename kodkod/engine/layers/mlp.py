"""The gated (SwiGLU or GeGLU) feed-forward layer."""

from dataclasses import dataclass

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, Features
from kodkod.engine.formats.projection import load_projection, loading_scratch, product_scratch
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.sharding.exchange import Added, Collectives, Join, alone
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.projection import Product, Projection
from kodkod.models.specs import MlpSpec


@dataclass(frozen=True)
class Mlp:
    kernels: Kernels
    entry: Projection  # gate and up
    down: Projection
    join: Join
    activation: Activation = "silu"

    def __call__(self, entry: Product) -> Product:
        return self.join(self.kernels.swiglu(entry, self.down, self.activation))


class StoredMlp:
    def __init__(self, checkpoint: Checkpoint, spec: MlpSpec, sharder: Sharder) -> None:
        self.linears = find_linears(checkpoint, spec.matrices)
        self._activation = spec.activation
        if sharder.ranks > 1:
            self.linears = _shared(self.linears, sharder)

    def footprint(self, costs: Costs, rows: int, sequences: int) -> Footprint:
        projections = self.linears[:2], self.linears[2:]
        # Gate, up and their product. The reference computes that in twice the precision, with three temporaries.
        row = (3 if costs.fused else 10) * self.linears[1].shape[1] * costs.item
        return Footprint(
            weights=sum(linear.nbytes(costs) for linear in self.linears),
            scratch=rows * row + max(product_scratch(linears, costs, rows) for linears in projections),
            loading=max(loading_scratch(linears, costs) for linears in projections),
            graph_scratch=sequences * row + sum(product_scratch(each, costs, sequences) for each in projections),
        )

    def load(self, kernels: Kernels, collectives: Collectives | None) -> Mlp:
        entry, down = load_projection(self.linears[:2], kernels), load_projection(self.linears[2:], kernels)
        return Mlp(kernels, entry, down, alone if collectives is None else Added(collectives), self._activation)


def _shared(linears: list[StoredLinear], sharder: Sharder) -> list[StoredLinear]:
    """A rank computes some of the inner features from start to end. They may be any, so where `down` has an order of
    its own, they are picked to suit it, and nothing has to be permuted between the ranks."""
    gate, up, down = linears
    best, least = max(each.format.block for each in linears), max(each.format.input_unit for each in linears)
    runs = sharder.features("MLP", down.layer.in_features, best, least)
    inner: Features = runs[sharder.rank]
    if down.permuted:
        inner = down.deal_inputs([len(run) for run in runs], sharder.rank)
    hidden = range(down.layer.out_features)
    entry = [linear.cut(Cut(hidden, inner)) for linear in (gate, up)]
    return [*entry, down.cut(Cut(inner, hidden, biased=sharder.rank == 0))]
