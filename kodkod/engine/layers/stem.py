"""What some families do between the embedding and the first block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.embedding import find_embedding
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.layers.block import UNPROJECTED
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.kernels.ops.projection import Normed, Projection, Ready, Residual
from kodkod.models.specs import Architecture, PerLayerInputsSpec


@dataclass(frozen=True)
class PerLayerInputs:
    """See `PerLayerInputsSpec`. The last division is folded into the table's scale and the norm's weight."""

    table: Embedding
    projection: Projection
    norm: Norm

    def __call__(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        rows, width = len(tokens), len(self.norm.weights.weight)
        (projected,) = self.projection.start((embedded * embedded.shape[1] ** -0.5).to(self.table.dtype)).values()
        delta = Normed(Ready((projected.reshape(-1, width),)), self.norm.weights)
        total, _ = self.norm(Residual(self.table(tokens).view(-1, width)), delta, UNPROJECTED)
        return total.total.view(rows, -1)


@dataclass(frozen=True)
class Stem:
    norm: Norm | None
    streams: int
    per_layer: PerLayerInputs | None

    def __call__(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        """The first block's input, from the embeddings. Both are float32."""
        if self.norm is not None:
            embedded = self.norm(Residual(embedded), None, UNPROJECTED)[1].values()[0].float()
        columns = [embedded] * self.streams + ([] if self.per_layer is None else [self.per_layer(embedded, tokens)])
        return embedded if len(columns) == 1 else torch.cat(columns, 1)

    def unfused(self) -> "Stem":
        """A copy whose norms are the reference's."""

        def plain(norm: Norm) -> Norm:
            return norm.with_kernels(norm.kernels.unfused())

        inputs = self.per_layer and replace(self.per_layer, norm=plain(self.per_layer.norm))
        return Stem(self.norm and plain(self.norm), self.streams, inputs)


class StoredStem:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, tokens: range) -> None:
        """`tokens` are those whose rows this rank holds."""
        self._architecture, norm, inputs = architecture, architecture.embedding_norm, architecture.per_layer_inputs
        self._norm = None if norm is None else StoredNorm(checkpoint, norm)
        self.per_layer = None if inputs is None else _StoredPerLayerInputs(checkpoint, inputs, tokens)

    def footprint(self, work: Workload) -> Footprint:
        """With the embeddings that it is given."""
        scratch = 4 * work.rows * (self._architecture.hidden_size + self._architecture.residual_width)
        own = Footprint(scratch=scratch) if self._norm is None else Footprint(self._norm.nbytes, scratch=3 * scratch)
        return own if self.per_layer is None else own + self.per_layer.footprint(work)

    def load(self, target: LoadTarget) -> Stem:
        norm = None if self._norm is None else self._norm.load(target.kernels)
        return Stem(norm, self._architecture.streams, None if self.per_layer is None else self.per_layer.load(target))


class _StoredPerLayerInputs:
    def __init__(self, checkpoint: Checkpoint, spec: PerLayerInputsSpec, tokens: range) -> None:
        self._spec, self._first, table, matrix = spec, tokens.start, spec.table, spec.projection
        self.table = find_embedding(checkpoint, table.name, table.in_features, table.out_features)
        if len(tokens) < table.in_features:
            self.table = replace(
                self.table, layer=replace(self.table.layer, cut=Cut(range(table.out_features), tokens))
            )
        self._projection = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
        self._norm = StoredNorm(checkpoint, replace(spec.norm, factor=0.5**0.5))

    def footprint(self, work: Workload) -> Footprint:
        costs, nbytes, width = work.costs, self.table.nbytes(work.costs), self._spec.table.out_features
        table = Footprint(lookups=nbytes) if costs.on_gpu else Footprint(weights=nbytes, loading=nbytes)
        # The rows, scaled; the projection; their sum and its norm; and a Triton norm's squares for each layer.
        row = width * (3 * 4 + costs.item * (3 if costs.fused else 11)) + 1024 * width // self._spec.norm.width
        return table + Footprint(self._norm.nbytes) + work.activations(row) + work.projections([self._projection])

    def load(self, target: LoadTarget) -> PerLayerInputs:
        kernels, scale = target.kernels, (self._spec.norm.width / 2) ** 0.5
        table = Embedding(
            self.table.load_for_lookup(kernels), kernels.dtype, self._first, target.collectives, scale=scale
        )
        return PerLayerInputs(table, load_projection([self._projection], kernels), self._norm.load(kernels))
