"""What a backend provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.attention import Attend, AttentionSpec, Cache, HeadNorms, PagedStep, Rotary
from kodkod.kernels.ops.projection import Product, Projection, Residual, RmsNorm
from kodkod.kernels.ops.tuning import Tuning
from kodkod.kernels.ops.weights import Weights


class Gating(Protocol):
    def __call__(self, gate_up: Product, then: Projection, activation: Activation = "silu") -> Product: ...


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    projection: Callable[[Sequence[Weights]], Projection]  # of matrices of one family
    dense: Callable[[Sequence[Tensor], Sequence[Tensor | None]], Projection]  # from weights and biases
    attention: Callable[[AttentionSpec, int, Rotary, HeadNorms | None], Cache]
    # The junctions, which `Kernels` describes.
    add_norm: Callable[[Residual, Product | None, RmsNorm, Projection], tuple[Residual, Product]]
    swiglu: Gating
    attend: Callable[[Attend, Product, PagedStep, Projection], Product]
    direct_rows: int = Tuning.direct_rows
