"""An MoE layer's experts and routing as every backend receives them, and the interface of what it builds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kodkod.kernels.ops.activations import Activation
from kodkod.kernels.ops.weights import Weights, moved

LEAST_SUM = 1e-20
"""Added to the sum that normalises a token's weights, since sigmoids can all be zero."""


class Expert(NamedTuple):
    """An MLP. A `Tensor` is an unquantized matrix, [out_features, in_features]. A layer's experts are all built alike,
    but gate, up and down may each have a format of their own."""

    gate: Weights | Tensor | None
    up: Weights | Tensor
    down: Weights | Tensor
    activation: Activation = "silu"
    biases: tuple[Tensor, ...] = ()  # float16, for each of `matrices`, which have none of their own

    @property
    def matrices(self) -> tuple[Weights | Tensor, ...]:
        return (self.up, self.down) if self.gate is None else (self.gate, self.up, self.down)

    def with_biases(self) -> list[tuple[Weights | Tensor, Tensor | None]]:
        """The matrices. A quantized one holds its bias, and a plain one has it beside it."""
        pairs = zip(self.matrices, self.biases or [None] * len(self.matrices), strict=True)
        return [
            (m, bias) if bias is None or isinstance(m, Tensor) else (replace(m, bias=bias), None) for m, bias in pairs
        ]

    def to(self, device: torch.device) -> "Expert":
        *gate, up, down = (m.to(device) if isinstance(m, Tensor) else moved(m, device) for m in self.matrices)
        biases = tuple(bias.to(device) for bias in self.biases)
        return Expert(gate[0] if gate else None, up, down, self.activation, biases)


@dataclass(frozen=True)
class Routing:
    """How a token's scores become its experts and their weights. `reference.experts.route` is the definition."""

    total: int  # the layer's experts
    active: int  # for each token. Of equal scores, the lower index wins
    normalised: bool  # the chosen experts' weights add up to 1, before they are scaled
    held: range  # the experts that are here. Others take part in the choice, but add nothing
    sigmoid: bool = False  # a weight is the sigmoid of a score, and not a softmax over all
    bias: tuple[float, ...] = ()  # for each expert: added to its weight, only to choose
    scales: tuple[float, ...] = ()  # for each expert: multiplies its final weight
    groups: tuple[int, int] = (1, 1)  # equal runs of experts, and how many are used: those whose best two are best
    fp32_scores: bool = False  # whatever the activation dtype

    @property
    def is_plain(self) -> bool:
        """Whether the best scores win, and their softmax is all that there is to it."""
        return not (self.sigmoid or self.bias or self.scales) and self.groups == (1, 1)

    def table(self, device: torch.device) -> Tensor:
        """float32 [2, total]: the bias and the scales."""
        rows = self.bias or (0.0,) * self.total, self.scales or (1.0,) * self.total
        return torch.tensor(rows, dtype=torch.float32, device=device)


class Experts(Protocol):
    def __call__(self, x: Tensor, scores: Tensor) -> Tensor:
        """The weighted sum of each row's experts, from x [rows, hidden] and the router's `scores` [rows, total]. All
        three are in the activation dtype, but for `fp32_scores`. The host reads none, so a graph can capture it."""


AddShared = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Adds the shared expert's result to the others', as `reference.experts.add_shared` defines."""
