"""The bytes that a model holds, and those that a decode step must read."""

from dataclasses import dataclass

from kodkod.commands.bench.source import BenchModel
from kodkod.kernels.dispatch import Kernels
from kodkod.models.streams import SparseAttentionSpec
from kodkod.protocol.types import PAGE_SIZE, Pools


@dataclass(frozen=True)
class SparseLayer:
    spec: SparseAttentionSpec
    page: int  # bytes, with the index's keys
    key: int  # the bytes of one of those

    def read(self, length: int) -> int:
        """The chosen tokens' keys and values and, once there is a choice, every block's index key."""
        block, kept = self.spec.block, self.spec.kept
        blocks, rest = divmod(length, block)
        attended = self.page - self.key * (PAGE_SIZE + PAGE_SIZE // block)
        return attended * (min(blocks, kept) * block + rest) // PAGE_SIZE + (blocks > kept) * blocks * self.key


@dataclass(frozen=True)
class Traffic:
    embedding: int  # held but not read, since a step needs one row for each sequence; 0 if on the host, or the head too
    weights: int
    layers: tuple[tuple[int, int | None], ...]  # the bytes of a cache page, and the attention window
    state: int = 0  # of one sequence, in all recurrent layers
    moe_layers: tuple[tuple[int, float], ...] = ()  # the bytes of a layer's experts, and the share that a token skips
    sparse: tuple[SparseLayer, ...] = ()  # these are not among `layers`
    borrowed: tuple[tuple[int, int | None], ...] = ()  # those of `layers` that a later layer reads again

    @classmethod
    def of(cls, source: BenchModel, kernels: Kernels) -> "Traffic":
        architecture, stored = source.architecture, source.stored
        embedding, *blocks, head = stored.footprints(kernels.costs, source.options.cache_mode, 1, 1)
        mixers = [(own.page, block.attention) for own, block in zip(blocks, architecture.blocks, strict=True)]
        sparse = (
            SparseLayer(mixer, page, mixer.index_norms[1].width * kernels.costs.item)
            for page, mixer in mixers
            if isinstance(mixer, SparseAttentionSpec)
        )
        moe_layers = (
            (stored.expert_footprint(part, kernels.costs, 1, 1).weights, 1 - block.mlp.active / len(block.mlp.experts))
            for part, block in enumerate(architecture.blocks, 1)
            if block.mlp.experts
        )
        return cls(
            max(embedding.weights - head.shared_with_first, 0),
            sum(part.weights for part in (*blocks, head)),
            tuple((page, mixer.window) for page, mixer in mixers if not isinstance(mixer, SparseAttentionSpec)),
            sum(block.state for block in blocks),
            tuple(moe_layers),
            tuple(sparse),
            tuple((blocks[at].page, mixers[at][1].window) for at in architecture.lenders.values()),
        )

    def cache(self, tokens: int, pools: Pools | None = None) -> int:
        pools = pools or Pools()
        windowed = pools.window_pages * PAGE_SIZE if pools.window else tokens
        pages = sum(page * (windowed if window else tokens) for page, window in self.layers)
        pages += tokens * sum(layer.page for layer in self.sparse)
        return pages // PAGE_SIZE + self.state * pools.states

    def step(self, length: int, batch: int) -> int:
        """The bytes of a decode step. A state counts twice, and tokens choose experts evenly and independently."""
        seen = sum(page * min(length, window or length) for page, window in self.layers + self.borrowed)
        seen += PAGE_SIZE * sum(layer.read(length) for layer in self.sparse)
        unread = sum(nbytes * skipped**batch for nbytes, skipped in self.moe_layers)
        return self.weights - int(unread) + batch * seen // PAGE_SIZE + 2 * batch * self.state
