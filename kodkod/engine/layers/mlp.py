"""The gated (SwiGLU) feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import Linear, find_linear
from kodkod.engine.layers.specs import MlpSpec
from kodkod.engine.placement import Footprint
from kodkod.kernels.tiers import Kernels


@dataclass(frozen=True)
class Mlp:
    kernels: Kernels
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        """[T, hidden] to [T, hidden]."""
        return self.down(self.kernels.swiglu(self.gate(x), self.up(x)))


class StoredMlp:
    def __init__(self, checkpoint: Checkpoint, spec: MlpSpec) -> None:
        self._spec = spec
        self.linears = [find_linear(checkpoint, m.name, m.in_features, m.out_features) for m in spec.matrices]

    def footprint(self, kernels: Kernels, rows: int) -> Footprint:
        matmul = max(kernels.scratch_bytes(m.in_features, m.out_features, rows) for m in self._spec.matrices)
        activations = 3 * rows * self._spec.up.out_features * kernels.dtype.itemsize  # gate, up and their product
        return Footprint(weights=sum(linear.nbytes(kernels) for linear in self.linears), scratch=activations + matmul)

    def load(self, kernels: Kernels) -> Mlp:
        gate, up, down = (linear.load(kernels) for linear in self.linears)
        return Mlp(kernels, gate, up, down)
