"""A projection or an embedding with an adapter's update beside it.

Fused operations treat a projection that they do not know like an unquantized one. They give it plain inputs, under
an exact norm and in the model's own order, and take finished outputs. So an update never sees a permutation, a
Hadamard transform or a deferred norm, and needs no kernel of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kodkod.kernels.ops.projection import Product, Projection, Ready
from kodkod.kernels.ops.weights import Linear
from kodkod.kernels.reference.padded import add_product

Expand = Callable[[Tensor, Tensor], None]
"""Adds the up-projection of `low` [rows, rank] to y [rows, out_features]."""


def expand_fused(up: Tensor, low: Tensor, y: Tensor) -> None:
    """Multiplies by `up` [out_features, rank] and adds, in one operation."""
    add_product(y, low, up)


def expand_unfused(up: Linear, low: Tensor, y: Tensor) -> None:
    """Multiplies and then adds. A CPU does so, as its `Linear` gives a row the same bits in any batch."""
    y.add_(up(low))


@dataclass(frozen=True)
class Update:
    """What all adapters add to one matrix of a projection."""

    matrix: int
    ranks: slice  # its columns in the result of `LowRank.down`
    expand: Expand
    bias: Tensor | None  # [out_features]


@dataclass(frozen=True, eq=False)
class LowRank:
    """A projection with LoRA updates: one down-projection for all matrices and adapters, then one up for each."""

    base: Projection
    down: Linear
    updates: tuple[Update, ...]

    def start(self, x: Tensor) -> Product:
        outputs, low = self.base.start(x).values(), self.down(x)
        for update in self.updates:
            update.expand(low[:, update.ranks], outputs[update.matrix])
            if update.bias is not None:
                outputs[update.matrix].add_(update.bias)
        return Ready(outputs)


@dataclass(frozen=True, eq=False)
class Blend:
    """A matrix that adapters replace in part."""

    base: Projection
    share: float  # the weight of `base` in the sum
    replacement: Linear

    def start(self, x: Tensor) -> Product:
        return Ready((self.replacement(x).add_(self.base.start(x).values()[0], alpha=self.share),))


@dataclass(frozen=True)
class EmbeddingUpdate:
    down: Tensor  # [vocab, rank]
    expand: Expand

    def add(self, tokens: Tensor, embedded: Tensor) -> None:
        """Adds the update of the int32 `tokens` [T] to their embeddings [T, hidden]."""
        self.expand(self.down.index_select(0, tokens), embedded)
