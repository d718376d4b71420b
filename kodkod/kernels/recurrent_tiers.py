"""Which tier advances a layer's recurrent state."""

from collections.abc import Hashable

from torch import Tensor

from kodkod.kernels.projection import Projection
from kodkod.kernels.recurrent import Beside, Recurrence, RecurrentWeights
from kodkod.kernels.reference.recurrent import ReferenceRecurrence
from kodkod.kernels.tiers import Kernels


def recurrent_entry(kernels: Kernels, main: Projection, strength: Tensor, decay: Tensor) -> Projection:
    """Adds the plain matrices, each [value_heads, hidden], to the projection of qkv and the gate."""
    return Beside(main, kernels.dense([strength, decay], [None, None]))


def load_recurrence(
    kernels: Kernels, weights: RecurrentWeights, slots: int, ends: tuple[Projection, Projection, int], kinds: Hashable
) -> Recurrence:
    return ReferenceRecurrence(weights, slots, kernels.dtype)
