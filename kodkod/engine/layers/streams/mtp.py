"""An MTP head whose state is the residual's streams."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.block import StoredBlock
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.mtp.layer import Mtp, normed
from kodkod.engine.layers.mtp.stored import StoredMtp
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.streams.block import StoredStreamBlock
from kodkod.engine.layers.streams.mixer import StoredMixingNorm
from kodkod.kernels.ops.projection import Product, Projection, Residual
from kodkod.models.specs import Architecture, NormSpec
from kodkod.models.streams import StreamMtpSpec


@dataclass(frozen=True, kw_only=True)
class StreamMtp(Mtp):
    embedding_fusion: Projection
    stream_norm: Norm  # of one stream, without weights. `state_norm` has those

    def states_of(self, norm: Norm, residual: Residual, delta: Product | None) -> Tensor:
        return residual.total if delta is None else residual.total + delta.values()[0]

    def for_logits(self, states: Tensor) -> Tensor:
        return normed(self.norm, Residual(states))

    def as_input(self, states: Tensor) -> Tensor:
        each = normed(self.stream_norm, Residual(self._by_stream(states)))
        return (each.view_as(states) * self.state_norm.weights.weight).to(each.dtype)

    def _fused(self, tokens: Tensor, previous: Tensor) -> Residual:
        (embedded,) = self.embedding_fusion.start(
            normed(self.embedding_norm, Residual(self.embedding(tokens)))
        ).values()
        (streams,) = self.fusion.start(self._by_stream(previous)).values()
        return Residual((streams.float().reshape(len(tokens), -1, embedded.shape[1]) + embedded[:, None]).flatten(1))

    def _by_stream(self, states: Tensor) -> Tensor:
        return states.reshape(-1, len(self.stream_norm.weights.weight))


class StoredStreamMtp(StoredMtp):
    _block_type = StoredStreamBlock

    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, spec: StreamMtpSpec, blocks: Sequence[StoredBlock]
    ) -> None:
        super().__init__(checkpoint, architecture, spec, blocks)
        self._norms[-1] = self._mixer = StoredMixingNorm(checkpoint, spec.norm)
        self._embedding_fusion = find_linears(checkpoint, [spec.embedding_fusion])
        self._stream_norm = StoredNorm(checkpoint, NormSpec.unweighted(architecture.hidden_size, spec.state_norm.eps))

    def beside(self, head: Footprint, work: Workload, draft_rows: int, *, shares_embedding: bool) -> Footprint:
        own = self._mixer.footprint(work).then(work.projections(self._embedding_fusion))
        return super().beside(head, work, draft_rows, shares_embedding=shares_embedding).then(own)

    def load(self, target: LoadTarget, embedding: Embedding | None) -> StreamMtp:
        kernels, usual = target.kernels, super().load(target, embedding)
        fusion = load_projection(self._embedding_fusion, kernels)
        return StreamMtp(**vars(usual), embedding_fusion=fusion, stream_norm=self._stream_norm.load(kernels))
