"""A loaded model: runs of blocks, each on one device."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kodkod.engine.batch import Batch
from kodkod.engine.devices.placement import Context
from kodkod.engine.layers.block import Block, BlockInputs
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.head import Head, finished
from kodkod.engine.layers.interface import CachedTensors
from kodkod.engine.layers.mtp.layer import Mtp
from kodkod.engine.layers.rotary import RotaryTables
from kodkod.engine.layers.stem import Stem
from kodkod.engine.sharding.ranks import RankGroup
from kodkod.kernels.checks.random_weights import random_rows
from kodkod.kernels.ops.alike import ALIKE_ROWS
from kodkod.kernels.ops.projection import Residual, kept
from kodkod.protocol.types import ModelInfo, Pools

_CHAINED_BLOCKS = 4


@dataclass(frozen=True)
class Segment:
    """The parts on one device. So that a graph can capture it, it never syncs or branches on a tensor's values."""

    device: torch.device
    capturable: bool
    embedding: Embedding | None  # in the first segment
    blocks: tuple[Block, ...]
    head: Head | None  # in the last segment
    on_cpu_backend: bool = False
    tables: RotaryTables | None = None
    mtp: Mtp | None = None  # beside the head
    stem: Stem | None = None  # after the embedding
    per_layer_width: int = 0  # of the inputs that follow the residual in its rows

    @property
    def width(self) -> int:
        """Of the rows that its blocks take and return."""
        return len(self.blocks[0].attention_norm.weights.weight) + self.per_layer_width

    @property
    def reads_tokens(self) -> bool:
        """Whether any part after the embedding does."""
        return self.mtp is not None or any(each.reads_tokens for each in self.blocks)

    def embed(self, tokens: Tensor) -> Tensor:
        """The first block's input, float32 [T, width], for the int32 `tokens` [T]."""
        assert self.embedding is not None
        embedded = self.embedding(tokens)
        return embedded if self.stem is None else self.stem(embedded, tokens)

    def only(self, block: Block) -> "Segment":
        """A segment that runs this block and nothing else."""
        return replace(self, embedding=None, blocks=(block,), head=None, mtp=None)

    def __call__(self, hidden: Tensor | None, batch: Batch) -> Tensor:
        """Runs the parts. Takes and returns the float32 residual [T, width], which is left unchanged.

        The first segment takes None instead, and the last returns float32 logits [R, vocab].
        """
        if self.embedding is not None:
            hidden = self.embed(batch.tokens)
        assert hidden is not None
        per_layer = None
        if self.per_layer_width:
            hidden, per_layer = hidden.split_with_sizes(
                [hidden.shape[1] - self.per_layer_width, self.per_layer_width], 1
            )
        residual, delta, inputs = Residual(hidden), None, BlockInputs(batch.tokens, per_layer)
        for block in self.blocks:
            step = (batch.windowed if block.windowed else None) or batch.paged
            residual, delta = block(residual, delta, step, inputs)
        if self.head is not None:
            if self.mtp is not None:
                delta = finished(delta)
                self.mtp.observe(self.mtp.states_of(self.head.norm, residual, delta), batch)
            return self.head(residual.total, delta, batch.logit_rows)
        total = residual.total if delta is None else kept(residual.total, delta) + delta.values()[0]
        return total if per_layer is None else torch.cat([total, per_layer], 1)

    def choose_overlap(self) -> bool:
        """Lets the card choose how products overlap with the launches before them, and says if that changed. A step of
        one row must have run, so that the self-checks of its fused operations are over."""
        if not self.blocks or (kernels := self.blocks[0].attention_norm.kernels).overlap.offered is None:
            return False
        blocks, width = self.blocks[:_CHAINED_BLOCKS], len(self.blocks[0].attention_norm.weights.weight)
        hidden = random_rows(1, width, self.device).float()

        def chain() -> list[Tensor]:
            return [x for block in blocks for x in block.chain_of_products(hidden)]

        return kernels.overlap.choose(kernels.chooser, chain)

    def allocate(self, context: Context, pools: Pools) -> None:
        """Gives each layer of attention its whole cache, empty."""
        for block in self.blocks:
            if block.attention.cache is not None:
                block.attention.cache.allocate(context.pages_of(pools, block.windowed))
        if self.mtp is not None:
            self.mtp.allocate(context.pages)

    def abridged(self) -> "Segment":
        """A copy with two blocks of each kind, whose step takes as much memory as the whole segment's."""
        kinds = [block.kind for block in self.blocks]
        kept = (block for index, block in enumerate(self.blocks) if kinds[:index].count(kinds[index]) < 2)
        return replace(self, blocks=tuple(kept))


@dataclass(frozen=True)
class Transformer:
    """A loaded model. Each block's cache has the size that `info` gives it, plus page 0 for graph padding."""

    info: ModelInfo
    segments: tuple[Segment, ...]
    rank_group: RankGroup = field(default_factory=RankGroup)  # the processes that hold the other shards, if any

    def cached(self) -> list[CachedTensors]:
        """All that this process keeps for a page or for a snapshot."""
        own = [each for segment in self.segments for block in segment.blocks for each in block.cached()]
        if (mtp := self.segments[-1].mtp) is None:
            return own
        return [*own, mtp.attention.cached(), CachedTensors(by_page=(mtp.page_states,))]

    @property
    def alike_rows(self) -> int:
        """The most decode rows of one sequence, alone in a step, whose logits have the very bits that they would get
        one by one. It is 1 if no two do."""
        norms = [block.attention_norm for segment in self.segments for block in segment.blocks]
        norms += [segment.head.norm for segment in self.segments if segment.head is not None]
        own = min((norm.kernels.alike_rows for norm in norms), default=ALIKE_ROWS)
        return own if self.rank_group.keeps_rows_alike else 1
