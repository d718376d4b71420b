"""The inputs of paged attention: the shape of a layer, its position encoding, and where a step's tokens live."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kodkod.kernels.ops.projection import Identity, Product, Projection, Ready
from kodkod.system.units import ceil_div

GROUP = 32
"""Cached values that share a Hadamard rotation and a scale."""

KV_TILE = 32
"""Tokens that the Triton backends store, and attend to, together."""

FEW_TERMS = 8
"""The terms of a `KeyCalibration` with key means for the first token and only some rotary pairs."""

WAVE_GAIN = 64.0
"""Multiplies `Rotary.waves` and divides their coefficients, so that a large query times a large key mean fits FP16."""

_NO_WINDOW = 1 << 30


def all_terms(head_dim: int) -> int:
    """The terms of a `KeyCalibration` with a key mean for every pair. A tensor-core product takes four at a time."""
    return max(FEW_TERMS, (head_dim // 2 + 4) // 4 * 4)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q.k before the softmax
    window: int | None  # a token sees this many tokens, itself included; None sees all
    key_bits: int  # 2 to 8, or 16 for FP16
    value_bits: int
    page_size: int
    key_bias: bool = False
    softcap: float | None = None  # a score s becomes softcap * tanh(s / softcap). Keys then get no means
    halved: int | None = None  # see `order`
    sinks: bool = False  # see `Cache.sinks`
    gated: bool = False  # as projected, each query is followed by as many gates, whose sigmoids multiply its result
    projected: int = 3  # of q, k and v. With 2, the values are the keys as projected. With 1, see `Cache.read_from`
    value_eps: float | None = None  # of an RMSNorm without weights, of each value head
    centred: bool = False  # its `HeadNorms` subtract the mean first, which makes them LayerNorms
    lends: bool = False  # later layers read its cache, so its self-check covers their kernels

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the queries with their gates, the keys and the values, as projected."""
        keys = self.kv_heads * self.head_dim
        return ((2 if self.gated else 1) * self.heads * self.head_dim, keys, keys)[: self.projected]

    @property
    def order(self) -> list[int] | None:
        """For each dimension of a query or key as `Rotary` pairs them, the model's own. None if they are the same.

        The model's first `halved` pairs lie that far apart, and the others are neighbours.
        """
        if (halved := self.halved) is None:
            return None
        pairs = range(self.head_dim // 2)
        return [pair + side * halved if pair < halved else 2 * pair + side for side in (0, 1) for pair in pairs]

    @property
    def reach(self) -> int:
        """The window as kernels take it: always a number, and one that fits 32 bits."""
        return min(self.window or _NO_WINDOW, _NO_WINDOW)

    @property
    def stored_dim(self) -> int:
        """A head's width in the cache: whole groups, padded with zeros."""
        return ceil_div(self.head_dim, GROUP) * GROUP

    @property
    def page_bytes(self) -> int:
        """The size of one page of one layer, which is the same in every backend."""
        group_bytes = sum(4 * bits + (2 if bits < 16 else 0) for bits in (self.key_bits, self.value_bits))
        return self.page_size * self.kv_heads * self.stored_dim // GROUP * group_bytes

    @property
    def term_counts(self) -> tuple[int, ...]:
        """The counts of terms that a `KeyCalibration` may have, fewest first. Each is a variant of the kernels."""
        if self.key_bits == 16:
            return ()
        return tuple(sorted({FEW_TERMS, all_terms(self.head_dim) if self.key_bias else FEW_TERMS}))

    @property
    def calibration_bytes(self) -> int:
        return max((4 * self.kv_heads * (5 * self.head_dim // 2 + terms) for terms in self.term_counts), default=0)


@dataclass(frozen=True)
class Rotary:
    """Rotary position tables, float32 [positions, head_dim / 2]. Dimension i turns with i + head_dim / 2."""

    cos: Tensor
    sin: Tensor
    query_gains: Tensor | None = None  # float32 [positions]

    @cached_property
    def waves(self) -> Tensor:
        """How a key mean turns with its position: float16 [KV tiles, all_terms, KV_TILE, 2].

        Row 0 is zero but for the cosine at position 0. Row 1 + p has pair p's cosine less its value at position 0, and
        its sine. A softmax does not see that constant, and slow pairs round far better without it.
        """
        positions, pairs = self.cos.shape
        padded = ceil_div(positions, KV_TILE) * KV_TILE
        waves = self.cos.new_zeros((padded, all_terms(2 * pairs), 2), dtype=torch.float16)
        waves[:1, 0, 0] = self.cos[:1, 0] * WAVE_GAIN
        waves[:positions, 1 : 1 + pairs, 0] = (self.cos - self.cos[:1]).mul_(WAVE_GAIN)
        waves[:positions, 1 : 1 + pairs, 1] = self.sin * WAVE_GAIN
        return torch.unflatten(waves, 0, (-1, KV_TILE)).transpose(1, 2).contiguous()


class KeyCalibration(NamedTuple):
    """Quantized keys are stored as (key - key_mean) / scale, taken before they are turned to their position.

    Attention gives both back in full, so any calibration is right at any position, and a good one leaves less to round.
    Each rotary pair with a mean adds a *term* to the scores, as does the first token, which has a mean of its own.
    That one term has one magnitude, so `first` must equal `key_mean` in any pair whose magnitude is not pair 0's.
    """

    key_mean: Tensor  # float32 [kv_heads, head_dim], zero in pairs that have no term
    first: Tensor  # float32 [kv_heads, head_dim]: the key mean at position 0
    scale: Tensor  # float32 [kv_heads, head_dim / 2], for both dimensions of a pair
    terms: Tensor  # int32 [kv_heads, count]: distinct rows of `Rotary.waves`. Above FEW_TERMS, all of them in order

    @classmethod
    def neutral(cls, spec: AttentionSpec, device: torch.device, count: int = FEW_TERMS) -> "KeyCalibration":
        key_mean, first = (torch.zeros(spec.kv_heads, spec.head_dim, device=device) for _ in range(2))
        terms = torch.arange(count, dtype=torch.int32, device=device).repeat(spec.kv_heads, 1)
        return cls(key_mean, first, torch.ones(spec.kv_heads, spec.head_dim // 2, device=device), terms)

    def to(self, device: torch.device) -> "KeyCalibration":
        return KeyCalibration(*(x.to(device).contiguous() for x in self))


@dataclass(frozen=True)
class HeadNorms:
    """RMSNorm of each query and key head, applied before the rotation."""

    query: Tensor  # float32 [heads, head_dim]
    key: Tensor  # float32 [kv_heads, head_dim]
    eps: float


@dataclass(frozen=True)
class Prefill:
    """A sequence that brings several tokens to a step."""

    count: int  # tokens in this step
    length: int  # tokens in the cache after this step
    stops: tuple[int, ...] = ()  # rising counts of its tokens, after which recurrent layers leave a state too


@dataclass(frozen=True)
class PagedStep:
    """Where a step's T tokens go, and what its S sequences see.

    The first `decodes` sequences bring one token each, and everything about them is read from the tensors, so a step
    with no `prefills` can be captured in a graph. The tokens of `prefills` follow in order. A draft is verified as a
    run of such sequences that share a table, at consecutive positions, and each sees the tokens of those before it.
    No other sequence sees a KV tile to which the step appends.

    A recurrent layer starts each sequence from the state in its source slot, and leaves the result in its target, which
    may be the same. Slots count from 1: source 0 is the empty state, and target 0 is dropped. `ops/recurrent.py` has
    the rules for drafts and for a prefill's `stops`. Apart from those, no row writes a slot that another uses.

    With `bounds`, the prefills too are read on the device, so a captured step serves any that fit its T rows and its
    P = S - decodes places for prompts. Every layer must then say `reads_bounds`. The runner fills in:

    - `prefills`: empty. `decodes`, T and S are the graph's, and 0 <= decodes < T and P >= 1.
    - `bounds`: prompt i is sequence decodes + i, and has the rows from bounds[i] up to bounds[i + 1], which may be a
      single one. So bounds[0] is `decodes`, the entries never fall, and the last is at most T.
    - A spare decode, as in any graph: position 0, length 1, the slot and first table entry of a page that no sequence
      owns, and source and target 0.
    - A spare prompt: no rows, so its bound repeats. Its length, table, source and target are ignored.
    - The spare rows from bounds[P] on: position 0 and slot 0. They store nothing, and their results are zero.
    """

    positions: Tensor  # int32 [T]
    slots: Tensor  # int32 [T]: page * page_size + offset
    tables: Tensor  # int32 [S, any width], rows contiguous; entries past a sequence's length are never read
    lengths: Tensor  # int32 [S]: tokens in the cache after this step, at least 1
    decodes: int
    prefills: tuple[Prefill, ...]
    states: tuple[Tensor, Tensor] | None = None  # sources and targets, int32 [S + stops], if any layer is recurrent
    bounds: Tensor | None = None  # int32 [S - decodes + 1]
    depths: Tensor | None = None  # int32 [decodes]: a row's place in its sequence's run, 0 for padding. None: all 0
    records: tuple[Tensor, Tensor] | None = None  # int32 [decodes]: the first of a row's records, and their count

    @property
    def only_decodes(self) -> bool:
        return not self.prefills and self.bounds is None


def paged_step(spans: tuple[Prefill, ...], decodes: int, tables: Tensor, page_size: int) -> PagedStep:
    """The step in which sequence i brings spans[i], on the device of `tables`. Decodes with equal tables and
    consecutive lengths make a run."""
    depths, pages = [0] * decodes, tables[:decodes].tolist()
    for row in range(1, decodes):
        if pages[row] == pages[row - 1] and spans[row].length == spans[row - 1].length + 1:
            depths[row] = depths[row - 1] + 1
    ranges = [torch.arange(s.length - s.count, s.length, dtype=torch.int32, device=tables.device) for s in spans]
    slots = [table[at // page_size] * page_size + at % page_size for table, at in zip(tables, ranges, strict=False)]
    lengths = torch.tensor([span.length for span in spans], dtype=torch.int32, device=tables.device)
    step = PagedStep(torch.cat(ranges), torch.cat(slots), tables, lengths, decodes, spans[decodes:])
    return replace(step, depths=torch.tensor(depths, dtype=torch.int32, device=tables.device))


class Cache(ABC):
    """One layer's attention and its cache. Replacing `calibration` spoils the cached tokens, and any graph that has
    captured it."""

    def __init__(self, spec: AttentionSpec, rotary: Rotary, norms: HeadNorms | None) -> None:
        self.spec, self.norms = spec, norms
        self._source: Self | None = None
        self._calibration = KeyCalibration.neutral(spec, rotary.cos.device) if spec.key_bits < 16 else None
        self.sinks = rotary.cos.new_zeros(spec.heads) if spec.sinks else None
        """float32 [heads], for the layer to fill in: the score of a token that every query sees and that has no value.
        It is neither scaled nor capped."""

    @property
    def owner(self) -> Self:
        """The cache whose pages this one attends to."""
        return self._source or self

    @property
    def calibration(self) -> KeyCalibration | None:
        return self.owner._calibration

    @calibration.setter
    def calibration(self, calibration: KeyCalibration | None) -> None:
        self._calibration = calibration

    def read_from(self, source: Self) -> None:
        """Makes a layer that projects only queries attend to an earlier layer's keys and values, which is then given
        each step first. The two have one backend and one kind of head."""
        assert self.spec.projected == 1 and type(source) is type(self)
        assert (source.spec.page_bytes, source.spec.window) == (self.spec.page_bytes, self.spec.window)
        self._source = source

    @property
    def reads_bounds(self) -> bool:
        """Whether it serves steps with `PagedStep.bounds`. The first such step may compile kernels."""
        return False

    def check_bounds(self) -> None:
        """Raises if the kernel for such steps is wrong over a long context. Only a cache that `reads_bounds` has it."""
        raise NotImplementedError

    def allocate(self, pages: int) -> None:
        """Replaces the cache with `pages` empty ones. Only a cache on a GPU is sized after it is made."""
        raise NotImplementedError

    def by_page(self) -> tuple[Tensor, ...]:
        """All that is kept for the cached tokens, as contiguous views with a row for each page, the dummy first."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: PagedStep) -> Tensor:
        """Takes q [T, heads * head_dim], without gates, and k and v [T, kv_heads * head_dim] as projected. Applies head
        norms and positions, appends to the cache, and returns q's shape."""

    def read(self, q: Tensor, step: PagedStep) -> Tensor:
        """Likewise for a step whose keys and values the `owner` already has."""
        raise NotImplementedError

    def between(self, qkv: Product, step: PagedStep, then: Projection) -> Product:
        """Attention with any gates, from the product whose matrices have `AttentionSpec.widths` to the next one."""
        (q, *kv), gates = qkv.values(), None
        if self.spec.gated:
            q, gates = torch.unflatten(q, 1, (-1, 2, self.spec.head_dim)).permute(2, 0, 1, 3).contiguous().flatten(2)
        heads = self(q, kv[0], kv[-1], step) if kv else self.read(q, step)
        return then.start(heads if gates is None else heads * _sigmoid(gates))

    def store(self, qkv: Product, step: PagedStep) -> None:
        """Appends a step's keys and values, where no result is wanted. A backend may then skip the attention."""
        self.between(qkv, step, Identity())

    def unprojected(self, qkv: Sequence[Tensor], step: PagedStep) -> Tensor:
        """`between` for finished values, and with no projection after it."""
        return self.between(Ready(tuple(qkv)), step, Identity()).values()[0]


def _sigmoid(x: Tensor) -> Tensor:
    """A batch-invariant sigmoid. A CPU's differs in the last bit at the end of a vector, so it runs in float64."""
    return x.sigmoid() if x.is_cuda else x.double().sigmoid().to(x.dtype)
