"""The bytes that a model holds, and those that a decode step must read."""

from dataclasses import dataclass

from kodkod.commands.bench.source import BenchModel
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import PAGE_SIZE, Pools


@dataclass(frozen=True)
class Traffic:
    embedding: int  # held but not read, since a step needs one row for each sequence; 0 if on the host, or the head too
    weights: int
    layers: tuple[tuple[int, int | None], ...]  # the bytes of a cache page, and the attention window
    state: int = 0  # of one sequence, in all recurrent layers
    moe_layers: tuple[tuple[int, float], ...] = ()  # the bytes of a layer's experts, and the share that a token skips

    @classmethod
    def of(cls, source: BenchModel, kernels: Kernels) -> "Traffic":
        architecture, stored = source.architecture, source.stored
        embedding, *blocks, head = stored.footprints(kernels.costs, source.options.cache_mode, 1, 1)
        windows = (block.attention.window for block in architecture.blocks)
        moe_layers = (
            (stored.expert_footprint(part, kernels.costs, 1, 1).weights, 1 - block.mlp.active / len(block.mlp.experts))
            for part, block in enumerate(architecture.blocks, 1)
            if block.mlp.experts
        )
        return cls(
            max(embedding.weights - head.shared_with_first, 0),
            sum(part.weights for part in (*blocks, head)),
            tuple(zip((block.page for block in blocks), windows, strict=True)),
            sum(block.state for block in blocks),
            tuple(moe_layers),
        )

    def cache(self, tokens: int, pools: Pools | None = None) -> int:
        pools = pools or Pools()
        windowed = pools.window_pages * PAGE_SIZE if pools.window else tokens
        pages = sum(page * (windowed if window else tokens) for page, window in self.layers)
        return pages // PAGE_SIZE + self.state * pools.states

    def step(self, length: int, batch: int) -> int:
        """The bytes of a decode step. A state counts twice, and tokens choose experts evenly and independently."""
        seen = sum(page * min(length, window or length) for page, window in self.layers)
        unread = sum(nbytes * skipped**batch for nbytes, skipped in self.moe_layers)
        return self.weights - int(unread) + batch * seen // PAGE_SIZE + 2 * batch * self.state
