"""Multi-head latent attention (arXiv 2405.04434), which caches one *latent* and one rotary key for all heads.

A head's key is its own projection of the normed latent, its *plain* part, beside the shared rotary key. Its value is
another projection of the latent. Both are linear, so they can be *absorbed*: the plain part of a query is carried
back to the latent's width, the latents themselves are attended to, and only their weighted sum is projected.

A quantized latent has the codes of `reference.attention`. The rotary key stays FP16: it is small, its error would be
the same in every head, and its large constant part would need a calibration.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kodkod.kernels.ops.attention import GROUP, PagedStep
from kodkod.kernels.ops.projection import Identity, OnlyMatrix, Product, Projection, Ready, RmsNorm, Separate
from kodkod.system.units import ceil_div, round_up

ABSORBED_ROWS = 256
"""The longest prefill that a GPU absorbs. A longer one expands its context to keys and values, which costs as much as
a few hundred absorbed queries and then halves the work of each."""

CPU_SPAN, CPU_SPLIT_BLOCKS = 256, 8
"""The tokens for which the CPU keeps one partial result, and the most blocks of heads whose spans threads share."""

_MOST_WARPS = 8 * 176  # that decode attention keeps busy on the largest card


@dataclass(frozen=True)
class LatentSpec:
    heads: int
    rank: int  # the latent's width
    query_rank: int  # likewise for the queries' own bottleneck, or 0 if they are projected in one step
    plain_dim: int
    rotary_dim: int
    value_dim: int
    scale: float  # multiplies q.k before the softmax
    interleaved: bool  # rotary pair p is dimensions 2p and 2p + 1, and not p and p + rotary_dim / 2
    bits: int  # of the latent: 2 to 8, or 16 for FP16
    page_size: int
    window: ClassVar[None] = None

    @property
    def query_dim(self) -> int:
        """A query's width as projected: the plain part, and then the rotary one."""
        return self.plain_dim + self.rotary_dim

    @property
    def stored_rank(self) -> int:
        """The latent's width in the cache: whole groups, padded with zeros."""
        return round_up(self.rank, GROUP)

    @property
    def stored_rotary(self) -> int:
        return round_up(self.rotary_dim, GROUP)

    @property
    def stored_dim(self) -> int:
        return self.stored_rank + self.stored_rotary

    @property
    def page_bytes(self) -> int:
        """The size of one page of one layer, which is the same in every backend."""
        group_bytes = 4 * self.bits + (2 if self.bits < 16 else 0)
        return self.page_size * (self.stored_rank // GROUP * group_bytes + 2 * self.stored_rotary)

    @property
    def head_blocks(self) -> int:
        """The kernels take up to 32 heads at a time."""
        return ceil_div(self.heads, 32)

    @property
    def warps(self) -> int:
        """Of a GPU's program, in which each has 64 of the latent's dimensions."""
        return 1 << (ceil_div(self.rank, 64) - 1).bit_length()

    @property
    def most_programs(self) -> int:
        """That a GPU shares one row's heads and context among."""
        return _MOST_WARPS // self.warps


@dataclass(frozen=True)
class LatentWeights:
    query_norm: RmsNorm | None  # with a `query_rank`
    norm: RmsNorm  # of the latent
    up: Tensor  # any float type [heads, plain_dim + value_dim, rank]: to each head's plain key, and then its value


class LatentCache(ABC):
    """One layer's latent attention and its cache.

    Its `entry` is a product of two matrices: the queries or their bottleneck, and the latent followed by the rotary
    key. `query_up` takes the normed bottleneck to the queries.
    """

    reads_bounds = False  # see `PagedStep.bounds`

    def __init__(self, spec: LatentSpec) -> None:
        self.spec = spec

    @abstractmethod
    def allocate(self, pages: int) -> None:
        """Replaces the cache with `pages` empty ones."""

    @abstractmethod
    def by_page(self) -> tuple[Tensor, ...]:
        """All that is kept for the cached tokens, as contiguous views with a row for each page, the dummy first."""

    @abstractmethod
    def store(self, entry: Product, step: PagedStep) -> None:
        """Appends a step's tokens, where no result is wanted."""

    @abstractmethod
    def between(self, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection) -> Product:
        """Appends a step's tokens, attends, and projects the heads' values by `then`."""

    def unfused(self, entry: Product, query_up: Projection | None, step: PagedStep, then: Projection) -> Product:
        """`between`, with each product finished and begun by its own kernels."""
        plain = None if query_up is None else Separate([OnlyMatrix(query_up)])
        return then.start(self.between(Ready(entry.values()), plain, step, Identity()).values()[0])
