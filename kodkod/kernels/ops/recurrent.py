"""The inputs of the gated delta rule (arXiv 2412.06464), and the state that it keeps between steps.

Queries, keys and values first pass through a causal convolution of each channel and a SiLU. Queries and keys are then
scaled to unit length. Each value head has a state S [key_dim, value_dim], and a token does this to it:

    S = S * exp(rate * softplus(decay + offset))
    S = S + outer(k, (v - k @ S) * sigmoid(strength))
    result = rms_norm(q @ S / sqrt(key_dim)) * silu(gate)

A drafted token may be rejected, so it leaves a small *record* of its update in place of a state. A decode row begins
from its source slot, with some consecutive records applied. A run's first row so applies what was accepted of the last
draft, and must have a target. Its row at depth d has that target as its source, applies the d - 1 records of the rows
between them, and writes the next record. It has a target of its own only for a snapshot. No step writes a record that
another run reads. So a kernel can take a run through its registers, reading the state once and writing it once.

A prefill applies no records. With `stops` it is a chain of pieces, each with a source and a target of its own.

States have the type of the activations. In FP16, a decode rounds its state after every token, stored or not, so that
drafts change no bits. Rounding to the nearest would undo any decay of under 2^-12 a token, so it is dithered.

Mamba-2 (arXiv 2405.21060) is the same but for its rule. Its C, B and x are the queries, keys and values, and its groups
are the key heads. The convolution has a bias, and nothing is scaled to unit length, so the states are always float32:

    step = clamp(softplus(decay + offset))
    S = S * exp(rate * step) + outer(k, v * step)
    result = rms_norm((q @ S + skip * v) * silu(gate)), over all the value heads of a key head
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import PagedStep, Prefill
from kodkod.kernels.ops.projection import Both, MakeDense, Product, Projection

LENGTH_EPS = 1e-6
"""Added to the squared length of a query or a key."""

CHUNK = 16
"""Tokens that a Triton prefill takes through the state at once."""

DITHER_STEP, DITHER_PERIOD = 20251, 32768
"""The token at position p adds (p * STEP % PERIOD + 0.5) / PERIOD - 0.5 units in the last place before a state is
rounded. Their ratio is golden, so any stretch of tokens covers that range evenly."""


class RecurrentShape(NamedTuple):
    key_heads: int  # each serves `group` value heads in a row
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    sigmoid_gate: bool = False  # in place of the result's SiLU
    interleaved: bool = False  # one matrix gives each key head's query, key, values and gates in turn
    mamba: bool = False  # one matrix gives all gates, then the `channels`, then the decays

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The width of qkv: all queries, then all keys, then all values. Mamba has them in the opposite order."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def head_channels(self) -> int:
        """The channels of the query, key and value that one value head reads."""
        return 2 * self.key_dim + self.value_dim

    @property
    def projected(self) -> tuple[int, ...]:
        """The outputs of each of the entry's matrices that may be quantized."""
        if self.mamba or self.interleaved:
            return (self.channels + self.width + self.mamba * self.value_heads,)
        return self.channels, self.width

    def slot_bytes(self, item: int) -> int:
        """The size of one sequence's state and history, in every backend. `item` is the size of an activation."""
        history = item * self.value_heads * (self.taps - 1) * self.head_channels
        return history + (4 if self.mamba else item) * self.key_dim * self.width

    def record_bytes(self, item: int) -> int:
        return self.value_heads * (4 * (self.key_dim + self.value_dim + 1) + item * self.head_channels)


@dataclass(frozen=True)
class RecurrentWeights:
    """A recurrent layer's small weights, all contiguous float32."""

    shape: RecurrentShape
    filters: Tensor  # [taps, channels]: the last tap takes the newest token. Mamba's bias is one more row
    rates: Tensor  # [value_heads], negative
    offsets: Tensor  # [value_heads]
    norm: Tensor  # [value_dim], or [width] for Mamba
    eps: float
    skips: Tensor | None = None  # Mamba's, [value_heads]
    step_limits: tuple[float, float] = (0.0, torch.finfo(torch.float32).max)  # Mamba's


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
        return Both(self.main.start(x), self.plain.start(x))


class Records(NamedTuple):
    """What drafted tokens do to a state: S = S * decay + outer(key, change). Each is [records, value_heads, ...]."""

    keys: Tensor  # float32 [key_dim]
    changes: Tensor  # float32 [value_dim]
    decays: Tensor  # float32
    inputs: Tensor  # [head_channels], for the history


class DecodeRows(NamedTuple):
    """What a recurrent layer reads of a step's decodes, each int32 with an entry for a row."""

    sources: Tensor
    targets: Tensor
    depths: Tensor
    firsts: Tensor  # of the records that it applies
    counts: Tensor
    positions: Tensor

    @classmethod
    def of(cls, step: PagedStep) -> "DecodeRows":
        sources, targets = slots_of(step)
        if step.records is None or step.depths is None:
            none = torch.zeros_like(sources)
            return cls(sources, targets, none, none, none, step.positions)
        return cls(sources, targets, step.depths, *step.records, step.positions)


class Recurrence(ABC):
    """One layer's slots, and a backend's way of advancing them. Slot s is at index s - 1.

    Each value head keeps its own copy of its query's and key's history. That makes a slot a few percent larger, and
    lets heads be updated in place without waiting for each other.
    """

    def __init__(self, weights: RecurrentWeights, slots: int, dtype: torch.dtype) -> None:
        assert slots >= 1 and weights.shape.taps >= 2
        self.weights, shape = weights, weights.shape
        states = slots, shape.value_heads, shape.key_dim, shape.value_dim
        self.states = weights.norm.new_zeros(states, dtype=torch.float32 if shape.mamba else dtype)
        history = slots, shape.value_heads, shape.taps - 1, shape.head_channels
        self.history = weights.norm.new_zeros(history, dtype=dtype)  # the convolution's last inputs, oldest first
        self.allocate_records(0)

    def allocate_records(self, count: int) -> None:
        """Makes room for so many records, before any step is captured."""
        shape, heads = self.weights.shape, (max(count, 1), self.weights.shape.value_heads)
        keys, changes, decays = (self.weights.norm.new_zeros(*heads, *size) for size in (shape[2:3], shape[3:4], ()))
        self.records = Records(keys, changes, decays, self.history.new_zeros(*heads, shape.head_channels))

    @property
    def reads_bounds(self) -> bool:
        """Whether it serves steps with `PagedStep.bounds`. The first such step may compile kernels."""
        return False

    @abstractmethod
    def __call__(self, qkv: Tensor, gate: Tensor, strength: Tensor, decay: Tensor, step: PagedStep) -> Tensor:
        """Takes [T, channels], [T, width] and twice [T, value_heads] as projected. Returns [T, width].

        If they are interleaved, `qkv` and `gate` are both the one matrix's outputs. Mamba ignores `strength`.
        """

    def between(self, entry: Product, step: PagedStep, then: Projection) -> Product:
        return then.start(self(*self._inputs(entry), step))

    def _inputs(self, entry: Product) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        shape, values = self.weights.shape, entry.values()
        if shape.mamba:
            gate, qkv, decay = values[0].split_with_sizes([shape.width, shape.channels, shape.value_heads], 1)
            return qkv, gate, decay, decay
        return values[0], values[-3], values[-2], values[-1]


class Run(NamedTuple):
    """One sequence's decode rows: a token and its draft."""

    source: int
    target: int
    position: int = 0  # of the first
    applied: range = range(0)  # records
    recorded: range = range(0)  # one for each drafted token
    snapshot: tuple[int, int] = (0, 0)  # the depth of a drafted token that leaves a state too, and its target

    def rows(self) -> list[list[int]]:
        """Each row's entries in `DecodeRows`."""
        rows = [[self.source, self.target, 0, self.applied.start, len(self.applied), self.position]]
        for depth in range(1, len(self.recorded) + 1):
            target = self.snapshot[1] if depth == self.snapshot[0] else 0
            rows.append([self.target, target, depth, self.recorded.start, depth - 1, self.position + depth])
        return rows


def state_step(
    decodes: Sequence[Run | tuple[int, int]], prefills: Sequence[tuple[int, int, int]], on: Tensor
) -> PagedStep:
    """A step for recurrent layers, on the device of `on`. A prefill is a source, a target and a length."""
    rows = [row for each in decodes for row in Run(*each).rows()]
    columns = [[row[field] for row in rows] for field in range(len(DecodeRows._fields))]
    for end in (0, 1):
        columns[end] += [each[end] for each in prefills]
    own = DecodeRows(*(torch.tensor(column, dtype=torch.int32, device=on.device) for column in columns))
    spans, unused = tuple(Prefill(count, count) for _, _, count in prefills), own.sources[:0]
    step = PagedStep(own.positions, unused, unused, unused, len(rows), spans, (own.sources, own.targets))
    return replace(step, depths=own.depths, records=(own.firsts, own.counts))


def in_pieces(step: PagedStep) -> PagedStep:
    """The step with its prefills cut at their stops. A piece must run after the one before it."""
    pieces = tuple(
        Prefill(end - start, span.length - span.count + end)
        for span in step.prefills
        for start, end in itertools.pairwise((0, *span.stops, span.count))
    )
    return step if len(pieces) == len(step.prefills) else replace(step, prefills=pieces)


def slots_of(step: PagedStep) -> tuple[Tensor, Tensor]:
    assert step.states is not None, "a recurrent layer needs the step's state slots"
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in step.states)
    return step.states
