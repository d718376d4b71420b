"""Attention to the blocks of tokens that an *indexer* chooses, as Qwen4 has it.

A token has a few index queries and one index key. The key of a complete *block* is the mean of its tokens' keys,
normed, and turned to the block's first position. Its score is the sum over the heads of max(query . key, 0). A token
attends to the `kept` complete blocks that score highest, the earlier of equals first, and to the open block.

A page holds each token's key, since a draft or a rewind may reopen any block, and then each block's. Both have the
type of the activations, whatever the cache's mode.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.kernels.ops.attention import KV_TILE, Cache, PagedStep, Rotary
from kodkod.kernels.ops.projection import Product, Ready
from kodkod.system.units import MB, ceil_div

SCORE_BYTES = 32 * MB
"""Of the scores that a GPU holds at once. Larger steps take turns."""

MOST_SPLITS = 64
"""Of a decode's chosen tokens, on a GPU."""

CPU_ROWS = 16
"""The rows whose scores, or whose partial sums, a CPU holds at once."""


class IndexShape(NamedTuple):
    heads: int
    dim: int
    pairs: int  # that turn, by the first columns of the attention's tables: dimension i with i + pairs
    block: int  # tokens, a divisor of the page size
    kept: int

    @property
    def width(self) -> int:
        """Of the queries and then the key, as projected."""
        return (self.heads + 1) * self.dim

    @property
    def most_tokens(self) -> int:
        """That a token attends to. Up to this length, it attends to all."""
        return (self.kept + 1) * self.block - 1

    @property
    def split_tokens(self) -> int:
        """The same in every step, so that no row's result depends on the others."""
        return KV_TILE * max(ceil_div(self.most_tokens, KV_TILE * MOST_SPLITS), 2)

    def page_keys(self, page_size: int) -> int:
        return page_size + page_size // self.block


@dataclass(frozen=True)
class IndexWeights:
    shape: IndexShape
    norms: Tensor  # float32 [2, dim]: of the queries, and of the blocks' keys
    eps: float


@dataclass(frozen=True, kw_only=True)
class SparseStep(PagedStep):
    """A step with the blocks that each token attends to."""

    chosen: Tensor  # int32 [T, kept + 1]: the complete blocks in order, then the open one, then anything


class Index(ABC):
    """One layer's index keys, and a backend's way of choosing by them."""

    def __init__(self, weights: IndexWeights, pages: int, page_size: int, rotary: Rotary, dtype: torch.dtype) -> None:
        assert page_size % weights.shape.block == 0
        self.weights, self.shape, self.page_size = weights, weights.shape, page_size
        self._angles = rotary.cos.contiguous(), rotary.sin.contiguous()
        self.pages = weights.norms.new_zeros(pages, self.shape.page_keys(page_size), self.shape.dim, dtype=dtype)

    def allocate(self, pages: int) -> None:
        page, self.pages = self.pages.shape[1:], self.pages.new_empty(0)  # frees the old pages first
        self.pages = self.pages.new_zeros(pages, *page)

    @abstractmethod
    def append(self, projected: Tensor, step: PagedStep) -> Tensor:
        """Stores the keys of `projected` [T, width], and returns the normed and turned queries [T, heads * dim]."""

    @abstractmethod
    def choose(self, queries: Tensor, step: PagedStep) -> Tensor:
        """`SparseStep.chosen`, once the step is appended."""


class SparseCache(Cache):
    """Precedes a backend's attention among the bases of a class that can also attend in a `SparseStep`."""

    index: Index

    @property
    def reads_bounds(self) -> bool:
        return False

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        self.index.allocate(pages)

    def by_page(self) -> tuple[Tensor, ...]:
        return *super().by_page(), self.index.pages.flatten(1)

    def store(self, qkv: Product, step: PagedStep) -> None:
        """The product ends in the index's matrix."""
        *dense, projected = qkv.values()
        self.index.append(projected, step)
        super().store(Ready(tuple(dense)), step)

    def choosing(self, projected: Tensor, step: PagedStep) -> PagedStep:
        """Appends to the index, and returns the step in which to attend. Short prompts leave nothing to choose."""
        assert step.bounds is None
        queries = self.index.append(projected, step)
        if not step.decodes and all(span.length <= self.index.shape.most_tokens for span in step.prefills):
            return step
        return SparseStep(**vars(step), chosen=self.index.choose(queries, step))


def sequences_of_rows(step: PagedStep) -> list[int]:
    """The row of `step.tables` for each token."""
    counts = [1] * step.decodes + [span.count for span in step.prefills]
    return [sequence for sequence, count in enumerate(counts) for _ in range(count)]
