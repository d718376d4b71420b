"""The final norm and the projection to logits."""

from dataclasses import dataclass

from torch import Tensor

from kodkod.engine.checkpoint import Checkpoint
from kodkod.engine.formats import StoredEmbedding, find_linear, has_linear, load_projection
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.specs import Architecture
from kodkod.engine.placement import Footprint
from kodkod.engine.types import MAX_SCORED_ROWS
from kodkod.kernels.projection import Product, Projection, Ready, Residual
from kodkod.kernels.tiers import Kernels

_SCORING_COPIES = 2  # float32 logits and their log-softmax
_SAMPLER_COPIES = 9  # penalties, a sort with int64 indices, sums and noise
_KEPT_COPIES = 3  # token counts, and what the graphs hold between steps


@dataclass(frozen=True)
class Head:
    norm: Norm
    projection: Projection
    vocab_size: int

    def __call__(self, residual: Tensor, delta: Product | None, rows: Tensor) -> Tensor:
        """Float32 logits [R, vocab_size] for the int32 `rows` [R] of residual + delta."""
        if rows.shape[0] == 0:
            return residual.new_empty(0, self.vocab_size)
        chosen = None if delta is None else Ready((delta.values()[0].index_select(0, rows),))
        _, logits = self.norm(Residual(residual.index_select(0, rows)), chosen, self.projection)
        return logits.values()[0].float()


class StoredHead:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, embedding: StoredEmbedding) -> None:
        self._matrix = matrix = architecture.head
        self._embedding = embedding
        self._norm = StoredNorm(checkpoint, architecture.norm)
        # Converters store a head of its own and leave the tie flag set, so a stored head wins.
        self._linear = None
        if has_linear(checkpoint, matrix.name) or not architecture.tied:
            self._linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)

    def footprint(self, kernels: Kernels, rows: int, sequences: int) -> Footprint:
        hidden, vocab = self._matrix.in_features, self._matrix.out_features
        logit_rows = sequences + MAX_SCORED_ROWS
        logits = logit_rows * vocab * kernels.dtype.itemsize
        # The product's temporaries are gone by the time its logits are scored and sampled.
        multiplying = kernels.scratch_bytes(hidden, [vocab], logit_rows)
        sampling = 4 * vocab * (logit_rows * _SCORING_COPIES + sequences * _SAMPLER_COPIES)
        kept = 4 * vocab * sequences * _KEPT_COPIES
        projection = (self._embedding if self._linear is None else self._linear).nbytes(kernels)
        # On a CPU, the kernels lay a matrix out anew, so a tied head is a copy there.
        shared = self._linear is None and kernels.device.type != "cpu"
        return Footprint(
            weights=self._norm.nbytes + projection,
            scratch=logits + kept + max(multiplying, sampling) + 3 * 4 * rows * hidden,
            shared_with_first=projection if shared else 0,
        )

    def load(self, kernels: Kernels, table: Tensor | None) -> Head:
        """`table` is the embedding, if this segment already holds it."""
        if self._linear is not None:
            projection = load_projection([self._linear], kernels)
        else:
            projection = kernels.dense([self._embedding.load(kernels) if table is None else table], [None])
        return Head(self._norm.load(kernels), projection, self._matrix.out_features)
