"""The gated (SwiGLU) feed-forward layer."""

from dataclasses import dataclass

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import find_linear, load_projection, projection_scratch
from kodkod.engine.layers.specs import MlpSpec
from kodkod.engine.placement import Footprint
from kodkod.kernels.projection import Product, Projection
from kodkod.kernels.tiers import Kernels


@dataclass(frozen=True)
class Mlp:
    kernels: Kernels
    entry: Projection  # gate and up
    down: Projection

    def __call__(self, entry: Product) -> Product:
        return self.kernels.swiglu(entry, self.down)


class StoredMlp:
    def __init__(self, checkpoint: Checkpoint, spec: MlpSpec) -> None:
        self._spec = spec
        self.linears = [find_linear(checkpoint, m.name, m.in_features, m.out_features) for m in spec.matrices]

    def footprint(self, kernels: Kernels, rows: int) -> Footprint:
        matmul = max(projection_scratch(linears, kernels, rows) for linears in (self.linears[:2], self.linears[2:]))
        activations = 3 * rows * self._spec.up.out_features * kernels.dtype.itemsize  # gate, up and their product
        return Footprint(weights=sum(linear.nbytes(kernels) for linear in self.linears), scratch=activations + matmul)

    def load(self, kernels: Kernels) -> Mlp:
        return Mlp(kernels, load_projection(self.linears[:2], kernels), load_projection(self.linears[2:], kernels))
