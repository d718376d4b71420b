"""What some families do between the embedding and the first block."""

from dataclasses import dataclass

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.layers.block import UNPROJECTED
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.kernels.ops.projection import Residual
from kodkod.models.specs import Architecture


@dataclass(frozen=True)
class Stem:
    norm: Norm | None
    streams: int

    def __call__(self, embedded: Tensor) -> Tensor:
        """The first block's input, from the embeddings. Both are float32."""
        if self.norm is not None:
            embedded = self.norm(Residual(embedded), None, UNPROJECTED)[1].values()[0].float()
        return embedded if self.streams == 1 else embedded.repeat(1, self.streams)


class StoredStem:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._architecture, norm = architecture, architecture.embedding_norm
        self._norm = None if norm is None else StoredNorm(checkpoint, norm)

    def footprint(self, work: Workload) -> Footprint:
        """With the embeddings that it is given."""
        scratch = 4 * work.rows * (self._architecture.hidden_size + self._architecture.residual_width)
        return Footprint(scratch=scratch) if self._norm is None else Footprint(self._norm.nbytes, scratch=3 * scratch)

    def load(self, target: LoadTarget) -> Stem:
        return Stem(None if self._norm is None else self._norm.load(target.kernels), self._architecture.streams)
