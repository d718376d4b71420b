"""Looking tokens up in the embedding table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kodkod.engine.layers.lora import EmbeddingUpdate
from kodkod.engine.sharding.exchange import Collectives
from kodkod.kernels.offload.table import HostTable
from kodkod.kernels.ops.weights import column_blocks


@dataclass(frozen=True)
class Embedding:
    table: Tensor | HostTable  # [tokens, hidden]. A GPU holds it only if the head there is the same tensor
    dtype: torch.dtype  # of the activations
    first: int = 0  # the token of its first row
    collectives: Collectives | None = None  # to the ranks that hold the other tokens' rows
    update: EmbeddingUpdate | None = None
    scale: float = 1.0

    def __call__(self, tokens: Tensor) -> Tensor:
        """The float32 embeddings [T, hidden] of the int32 `tokens` [T]."""
        if self.collectives is None:
            embedded = self._rows(tokens)
        else:
            self.collectives.broadcast(tokens)  # tokens just sampled are on rank 0's device alone
            offsets = tokens - self.first
            own = offsets.clamp(0, len(self.table) - 1)
            embedded = self._rows(own).masked_fill_((own != offsets)[:, None], 0)
            self.collectives.add_up(embedded)
        return embedded.float() if self.scale == 1 else embedded.float() * self.scale

    def add_to(self, other: Tensor, share: float) -> Tensor:
        """Adds `share` of the table to another one, in place."""
        for rows in column_blocks(other.shape[1], len(other)):
            ids = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=other.device)
            other[rows].add_(self._stored(ids), alpha=share)
        return other

    def _stored(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows) if isinstance(self.table, Tensor) else self.table(rows)

    def _rows(self, rows: Tensor) -> Tensor:
        embedded = self._stored(rows).to(self.dtype)
        if self.update is not None:
            self.update.add(rows, embedded)
        return embedded
