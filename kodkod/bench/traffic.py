"""The bytes that a model holds, and those that a decode step must read."""

from dataclasses import dataclass

from kodkod.bench.source import Source
from kodkod.engine.models.stored import StoredModel
from kodkod.engine.types import PAGE_SIZE
from kodkod.kernels.tiers import Kernels


@dataclass(frozen=True)
class Traffic:
    embedding: int  # held but not read, since a step needs one row for each sequence; 0 if it is the head too
    weights: int
    layers: tuple[tuple[int, int | None], ...]  # the bytes of a cache page, and the attention window

    @classmethod
    def of(cls, source: Source, kernels: Kernels) -> "Traffic":
        architecture = source.architecture
        stored = StoredModel(source.checkpoint, architecture)
        embedding, *blocks, head = stored.footprints(kernels.costs, source.options.cache_mode, 1, 1)
        windows = (getattr(block.attention, "window", None) for block in architecture.blocks)
        return cls(
            embedding.weights - head.shared_with_first,
            sum(part.weights for part in (*blocks, head)),
            tuple(zip((block.page for block in blocks), windows, strict=True)),
        )

    def cache(self, tokens: int) -> int:
        return sum(page for page, _ in self.layers) * tokens // PAGE_SIZE

    def step(self, length: int, batch: int) -> int:
        seen = sum(page * min(length, window or length) for page, window in self.layers)
        return self.weights + batch * seen // PAGE_SIZE
