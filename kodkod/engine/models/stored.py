"""A model as its headers describe it: checked against the config and measured, but not yet read."""

from collections.abc import Callable

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import find_embedding
from kodkod.engine.layers.block import StoredBlock
from kodkod.engine.layers.head import StoredHead
from kodkod.engine.layers.specs import Architecture
from kodkod.engine.models.model import Segment
from kodkod.engine.placement import Footprint
from kodkod.engine.types import CacheMode
from kodkod.kernels.paged import Rotary
from kodkod.kernels.tiers import Kernels


class StoredModel:
    """Its parts are numbered: 0 is the embedding, the blocks follow, and the last is the head."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, cache_mode: CacheMode) -> None:
        self._hidden = architecture.hidden_size
        self._embedding = find_embedding(checkpoint, architecture.embedding, architecture.vocab_size, self._hidden)
        self._blocks = [StoredBlock(checkpoint, block, cache_mode) for block in architecture.blocks]
        self._head = StoredHead(checkpoint, architecture, self._embedding)
        self.parts = len(self._blocks) + 2
        self.formats = sorted({name for block in self._blocks for name in block.formats})

    def footprints(self, kernels: Kernels, rows: int, sequences: int) -> tuple[Footprint, ...]:
        """What each part needs for steps of up to `rows` tokens from up to `sequences` sequences."""
        return (
            Footprint(weights=self._embedding.nbytes(kernels), scratch=2 * 4 * rows * self._hidden),
            *(block.footprint(kernels, rows) for block in self._blocks),
            self._head.footprint(kernels, rows, sequences),
        )

    def load(self, span: range, kernels: Kernels, pages: int, rotary: Rotary, tick: Callable[[], None]) -> Segment:
        """Read the parts in `span`, calling `tick` after each."""
        embedding, blocks, head = None, [], None
        for part in span:
            if part == 0:
                embedding = self._embedding.load(kernels)
            elif part == self.parts - 1:
                head = self._head.load(kernels, embedding)
            else:
                blocks.append(self._blocks[part - 1].load(kernels, pages, rotary))
            tick()
        return Segment(kernels.device, kernels.capturable, embedding, tuple(blocks), head)
