"""An MoE layer's experts and routing as every backend receives them, and the interface of what it builds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kodkod.kernels.ops.weights import Weights


class Expert(NamedTuple):
    """A SwiGLU MLP without biases. A `Tensor` is an unquantized matrix, [out_features, in_features]."""

    gate: Weights | Tensor
    up: Weights | Tensor
    down: Weights | Tensor


@dataclass(frozen=True)
class Routing:
    total: int  # the layer's experts
    active: int  # for each token. Of equal scores, the lower index wins
    normalised: bool  # the softmax is over the chosen experts, and not over all
    held: range  # the experts that are here. Others take part in the choice, but add nothing


class Experts(Protocol):
    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        """The weighted sum of each row's experts, from x [rows, hidden] and the router's `scores` [rows, total]. All
        three are in the activation dtype. The host never reads a tensor, so a graph can capture it."""


AddShared = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Adds the shared expert's result to the others', as `reference.experts.add_shared` defines."""
