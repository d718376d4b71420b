"""A loaded MTP head, and how the model's own steps keep its cache.

The head's attention shares the model's page tables. Its entry at position p is made from token p and the model's state
at p - 1, or from zeros at position 0. So a page depends on no token beyond its own, and whatever holds for the model's
pages holds for the head's, as long as each page also keeps its last state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kodkod.engine.batch import Batch
from kodkod.engine.layers.block import Block
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.interface import TokenMixer
from kodkod.engine.layers.mtp.vocabulary import DraftVocabulary
from kodkod.engine.layers.norm import Norm
from kodkod.kernels.ops.attention import Cache, PagedStep
from kodkod.kernels.ops.latent import LatentCache
from kodkod.kernels.ops.projection import Identity, Product, Projection, Residual

LANES = 16
"""The sequences that the head guesses for at once. Each has a spare page after the pool's, for guesses past its own."""

DEEPEST = 7
"""The most guesses in a chain."""

_UNPROJECTED = Identity()


def normed(norm: Norm, residual: Residual, delta: Product | None = None) -> Tensor:
    """The norm of residual + delta, in the activation dtype."""
    return norm(residual, delta, _UNPROJECTED)[1].values()[0]


class Routes(NamedTuple):
    """Where a step's states come from and go to, as int64 rows."""

    recent_sources: Tensor  # [S]: in `Trail.recent`, the state before each span
    page_sources: Tensor  # [S]: in `Mtp.page_states`, the same for a span that starts a page
    previous: Tensor  # [T]: among the step's own states and then those two, the state before each token
    recent_targets: Tensor  # [T]
    page_targets: Tensor  # [T]


@dataclass(frozen=True)
class Trail:
    """A runner's memory of the model's latest states."""

    recent: Tensor  # [rows, hidden], after `Mtp.state_norm`
    routes: Tensor  # int64: the fields of `Routes`, one after another

    def routes_of(self, tokens: int, sequences: int) -> Routes:
        sizes = [sequences] * 2 + [tokens] * 3
        return Routes(*self.routes[: sum(sizes)].split_with_sizes(sizes))


@dataclass(frozen=True)
class Mtp:
    embedding: Embedding
    embedding_norm: Norm
    state_norm: Norm
    fusion: Projection
    state_first: bool  # among its inputs
    block: Block
    norm: Norm
    vocabulary: DraftVocabulary
    page_states: Tensor  # [pages, hidden]: the state at each page's last position, after `state_norm`
    rewind: int  # how far a sequence can go back, beside a draft, other than to a page's end
    costs: tuple[float, float]  # of a guess from the draft vocabulary and from the whole, as shares of a model's step
    trail: Trail | None = None  # without one, as in a self-check, each token gets its own state

    @property
    def attention(self) -> TokenMixer:
        return self.block.attention

    @property
    def hidden_size(self) -> int:
        return len(self.embedding_norm.weights.weight)

    @property
    def _cache(self) -> Cache | LatentCache:
        assert self.attention.cache is not None
        return self.attention.cache

    def allocate(self, pages: int) -> None:
        """Replaces the cache with one for `pages` of the model's."""
        self._cache.allocate(pages + LANES)
        self.page_states.resize_(pages, self.page_states.shape[1]).zero_()

    def observe(self, states: Tensor, batch: Batch) -> None:
        """Adds a step's tokens to the cache. `states` [T, hidden] are `states_of` the model."""
        previous = states = self.as_input(states)
        if (trail := self.trail) is not None:
            routes = trail.routes_of(len(states), len(batch.paged.lengths))
            recent = trail.recent.index_select(0, routes.recent_sources)
            earlier = torch.cat([states, recent, self.page_states.index_select(0, routes.page_sources)])
            previous = earlier.index_select(0, routes.previous)
            trail.recent.index_copy_(0, routes.recent_targets, states)
            self.page_states.index_copy_(0, routes.page_targets, states)
        _, entry = self.block.attention_norm(self._fused(batch.tokens, previous), None, self.attention.entry)
        self._cache.store(entry, batch.paged)

    def __call__(self, tokens: Tensor, previous: Tensor, step: PagedStep) -> Tensor:
        """The head's states [T, hidden] for the int32 `tokens` [T], given the states before them `as_input`."""
        return self.states_of(self.norm, *self.block(self._fused(tokens, previous), None, step))

    def states_of(self, norm: Norm, residual: Residual, delta: Product | None) -> Tensor:
        """The model's or the head's states, from the last block's results and the final norm."""
        return normed(norm, residual, delta)

    def for_logits(self, states: Tensor) -> Tensor:
        return states

    def as_input(self, states: Tensor) -> Tensor:
        return normed(self.state_norm, Residual(states.float()))

    def _fused(self, tokens: Tensor, previous: Tensor) -> Residual:
        embedded = normed(self.embedding_norm, Residual(self.embedding(tokens)))
        inputs = [previous, embedded] if self.state_first else [embedded, previous]
        return Residual(self.fusion.start(torch.cat(inputs, dim=1)).values()[0].float())
