"""The inputs of the gated delta rule (arXiv 2412.06464), and the state that it keeps between steps.

Queries, keys and values first pass through a causal convolution of each channel and a SiLU. Queries and keys are then
scaled to unit length. Each value head has a state S [key_dim, value_dim], and a token does this to it:

    S = S * exp(rate * softplus(decay + offset))
    S = S + outer(k, (v - k @ S) * sigmoid(strength))
    result = rms_norm(q @ S / sqrt(key_dim)) * silu(gate)
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep, Prefill
from kodkod.kernels.ops.projection import MakeDense, Product, Projection

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or a key."""

CHUNK = 16
"""Tokens that a Triton prefill takes through the state at once."""


class RecurrentShape(NamedTuple):
    key_heads: int  # each serves `group` value heads in a row
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The width of qkv: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def head_channels(self) -> int:
        """The channels of the query, key and value that one value head reads."""
        return 2 * self.key_dim + self.value_dim

    def slot_bytes(self, item: int) -> int:
        """The size of one sequence's state and history, in every backend. `item` is the size of an activation."""
        return 4 * self.key_dim * self.width + item * self.value_heads * (self.taps - 1) * self.head_channels


@dataclass(frozen=True)
class RecurrentWeights:
    """A delta-net's small weights, all contiguous float32."""

    shape: RecurrentShape
    filters: Tensor  # [taps, channels]: the last tap takes the newest token
    rates: Tensor  # [value_heads], negative
    offsets: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float


class Ends(NamedTuple):
    """The projections on either side of a recurrent layer, which its kernel may read from and write to."""

    entry: Projection
    hidden: int
    then: Projection


@dataclass(frozen=True, eq=False)
class Beside:
    """Two projections of one input. Strengths and decays are never quantized, so they cannot share a product."""

    main: Projection
    plain: Projection

    @classmethod
    def of(cls, main: Projection, strength: Tensor, decay: Tensor, dense: MakeDense) -> "Beside":
        return cls(main, dense([strength, decay], [None, None]))

    def start(self, x: Tensor) -> Product:
        return _Both(self.main.start(x), self.plain.start(x))


@dataclass(frozen=True)
class _Both:
    main: Product
    plain: Product

    @property
    def rows(self) -> int:
        return self.main.rows

    def values(self) -> tuple[Tensor, ...]:
        return *self.main.values(), *self.plain.values()


class Recurrence(ABC):
    """One layer's slots, and a backend's way of advancing them. Slot s is at index s - 1.

    Each value head keeps its own copy of its query's and key's history. That makes a slot a few percent larger, and
    lets heads be updated in place without waiting for each other.
    """

    def __init__(self, weights: RecurrentWeights, slots: int, dtype: torch.dtype) -> None:
        assert slots >= 1 and weights.shape.taps >= 2
        self.weights, shape = weights, weights.shape
        self.states = weights.norm.new_zeros(slots, shape.value_heads, shape.key_dim, shape.value_dim)
        history = slots, shape.value_heads, shape.taps - 1, shape.head_channels
        self.history = weights.norm.new_zeros(history, dtype=dtype)  # the convolution's last inputs, oldest first

    @property
    def reads_bounds(self) -> bool:
        """Whether it serves steps with `PagedStep.bounds`. The first such step may compile kernels."""
        return False

    @abstractmethod
    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        """Takes [T, channels], [T, width] and twice [T, value_heads] as projected. Returns [T, width]."""

    def between(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        qkv, gate, strength, decay = entry.values()
        return then.start(self(qkv, gate, strength, decay, step))


def state_step(decodes: Sequence[tuple[int, int]], prefills: Sequence[tuple[int, int, int]], on: Tensor) -> PagedStep:
    """A step for recurrent layers, on the device of `on`. A sequence is a source, a target, and a prefill's length."""
    sources, targets = (
        torch.tensor([each[end] for each in (*decodes, *prefills)], dtype=torch.int32, device=on.device)
        for end in (0, 1)
    )
    spans, unused = tuple(Prefill(count, count) for _, _, count in prefills), sources[:0]
    return PagedStep(unused, unused, unused, unused, len(decodes), spans, (sources, targets))


def slots_of(step: PagedStep) -> tuple[Tensor, Tensor]:
    assert step.states is not None, "a recurrent layer needs the step's state slots"
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in step.states)
    return step.states
