"""Several adapters as one: what they cost, and a model's layers with their sum applied.

A tensor that an adapter replaces whole counts as its difference from the model's own, so it scales and adds up as a
low-rank update does.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kodkod.checkpoint.reader import ALL
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut, index_of
from kodkod.engine.layers.block import Block
from kodkod.engine.layers.head import Head
from kodkod.engine.layers.interface import AnyLayer
from kodkod.engine.layers.latent import LatentAttention
from kodkod.engine.layers.lora import Blend, EmbeddingUpdate, Expand, LowRank, Update, expand_fused, expand_unfused
from kodkod.engine.layers.mlp import SHRINKAGE, Mlp
from kodkod.engine.layers.model import Segment
from kodkod.engine.layers.norm import Norm
from kodkod.engine.layers.stored_model import StoredModel
from kodkod.engine.lora.stored import LARGEST, Pair, StoredAdapter
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.projection import OnlyMatrix, Projection, root_mean_square
from kodkod.kernels.ops.weights import Linear
from kodkod.models.specs import BlockSpec, MatrixSpec, NormSpec
from kodkod.protocol.types import MAX_SCORED_ROWS, Adapter

logger = logging.getLogger(__name__)


class AdapterStack:
    """The adapters of one model. The constructor checks each against the architecture, from headers alone. A rank holds
    the same shard of an update as of its matrix."""

    def __init__(self, adapters: Sequence[Adapter], model: StoredModel) -> None:
        self.names = [adapter.folder.name for adapter in adapters]
        self._architecture, self._model = model.architecture, model
        self._adapters = [StoredAdapter(adapter, model.architecture) for adapter in adapters]

    def added_to(self, parts: Sequence[Footprint], costs: Costs, rows: int, batch_slots: int) -> tuple[Footprint, ...]:
        """The footprints of the model's parts, with the adapters."""
        if not self._adapters:
            return tuple(parts)
        model, item = self._architecture, costs.item
        table = MatrixSpec(model.embedding, model.vocab_size, model.hidden_size)
        added = [
            self._cost([table], [], rows, item),
            *(self._cost(b.matrices, [b.attention_norm, b.mlp_norm], rows, item) for b in model.blocks),
            self._cost([model.head], [model.norm], batch_slots + MAX_SCORED_ROWS, item),
        ]
        return tuple(part + cost for part, cost in zip(parts, added, strict=True))

    def apply(self, segment: Segment, span: range, kernels: Kernels) -> Segment:
        """An adapted copy of `segment`, which holds the parts in `span`. The two share their weights and cache."""
        specs = self._architecture.blocks[max(span.start - 1, 0) : span.stop - 1]
        blocks = tuple(self._block(block, spec, kernels) for block, spec in zip(segment.blocks, specs, strict=True))
        head = None if segment.head is None else self._head(segment.head, kernels)
        segment = replace(segment, blocks=blocks, head=head)
        if segment.embedding is None:
            return segment
        for each in (each for each in self._adapters if each.skipped):
            logger.warning(f"{each.skipped} tensors of {each.folder} are skipped, since they are for the vision tower.")
        name, update = self._architecture.embedding, None
        if pairs := self._pairs(name):
            down, up = _factors(pairs, self._model.cuts[name], summed=False)
            update = EmbeddingUpdate(_moved(down.T, kernels), _expand(up, kernels))
        table = segment.embedding.table
        if self._wholes(name):
            dtype = table.dtype if isinstance(table, Tensor) else kernels.dtype
            table = segment.embedding.add_to(*self._replacement(name, kernels.device, dtype))
        return replace(segment, embedding=replace(segment.embedding, table=table, update=update))

    def _cost(self, matrices: Sequence[MatrixSpec], norms: Sequence[NormSpec], rows: int, item: int) -> Footprint:
        weights = sum(4 * norm.width for norm in norms if self._wholes(norm.name))
        ranks = widest = loading = 0
        for matrix in (matrix for matrix in matrices if matrix.name in self._model.cuts):  # not other ranks' experts
            pairs, wholes = [pair for _, pair in self._pairs(matrix.name)], self._wholes(matrix.name)
            cut = self._model.cuts[matrix.name]
            inputs, outputs = len(cut.inputs), len(cut.outputs)
            rank, biased = sum(pair.rank for pair in pairs), cut.biased and any(pair.bias for pair in pairs)
            bias, replacement = outputs if biased else 0, inputs * outputs if wholes else 0
            weights += item * (rank * (inputs + outputs) + bias + replacement)
            ranks += rank
            widest = max(widest, outputs if pairs or wholes else 0)
            loading = max(loading, item * replacement if len(wholes) > 1 else 0)
        # The finished outputs of up to two matrices, which the fused kernels never hold.
        return Footprint(weights, scratch=max(loading, item * rows * (ranks + 2 * widest)))

    def _block(self, block: Block, spec: BlockSpec, kernels: Kernels) -> Block:
        return replace(
            block.with_kernels(kernels),
            attention_norm=self._norm(block.attention_norm, spec.attention_norm, kernels),
            attention=self._layer(block.attention, spec.attention.matrices, kernels),
            mlp_norm=self._norm(block.mlp_norm, spec.mlp_norm, kernels),
            mlp=block.mlp if spec.mlp.experts else self._layer(block.mlp, spec.mlp.matrices, kernels),
        )

    def _layer(self, layer: AnyLayer, matrices: Sequence[MatrixSpec], kernels: Kernels) -> AnyLayer:
        if not matrices:
            return layer
        if isinstance(layer, LatentAttention) and layer.query_up is not None:  # its matrix is the last but one
            layer = replace(layer, query_up=self._projection(layer.query_up, matrices[-2:-1], kernels))
            matrices = [*matrices[:-2], matrices[-1]]
        entry = self._projection(layer.entry, matrices[:-1], kernels)
        factor = SHRINKAGE if isinstance(layer, Mlp) and layer.restorer else 1.0
        output = self._projection(layer.output, matrices[-1:], kernels, factor)
        return replace(layer, kernels=kernels, entry=entry, output=output)

    def _head(self, head: Head, kernels: Kernels) -> Head:
        matrix, projection = self._architecture.head, head.projection
        if self._wholes(matrix.name):
            weight, share = self._replacement(matrix.name, kernels.device, kernels.dtype)
            whole = kernels.dense([weight], [None])
            projection = Blend(projection, share, OnlyMatrix(whole)) if share else whole
        norm = self._norm(head.norm, self._architecture.norm, kernels)
        return replace(head, norm=norm, projection=self._projection(projection, [matrix], kernels))

    def _norm(self, norm: Norm, spec: NormSpec, kernels: Kernels) -> Norm:
        if not self._wholes(spec.name):
            return norm.with_kernels(kernels)
        own = norm.weights.weight
        weight, share = self._replacement(spec.name, own.device, own.dtype)
        weight.add_(spec.offset * (1 - share)).mul_(spec.factor).add_(own, alpha=share)
        weights = replace(norm.weights, weight=weight, gain=root_mean_square(weight), response=None)
        return replace(norm, kernels=kernels, weights=weights)

    def _projection(
        self, base: Projection, matrices: Sequence[MatrixSpec], kernels: Kernels, bias_factor: float = 1.0
    ) -> Projection:
        downs: list[Tensor] = []
        updates = []
        for index, matrix in enumerate(matrices):
            if pairs := self._pairs(matrix.name):
                cut = self._model.cuts[matrix.name]
                down, up = _factors(pairs, cut, summed=True)
                biases = [adapter.read(pair.bias).float() * pair.scale for adapter, pair in pairs if pair.bias]
                bias = None
                if biases and cut.biased:
                    bias = _moved(torch.stack(biases)[:, index_of(cut.outputs)].sum(0) * bias_factor, kernels)
                first = sum(map(len, downs))
                updates.append(Update(index, slice(first, first + len(down)), _expand(up, kernels), bias))
                downs.append(down)
        return LowRank(base, _linear(torch.cat(downs), kernels), tuple(updates)) if updates else base

    def _blended(self, module: str, own: Tensor) -> Tensor:
        if not self._wholes(module):
            return own
        weight, share = self._replacement(module, own.device, own.dtype)
        return weight.add_(own, alpha=share)

    def _replacement(self, module: str, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, float]:
        """The scaled sum of the adapters' versions of a tensor, and the share that they leave to the model's own."""
        adapters = self._wholes(module)
        cuts = self._model.cuts
        rows = index_of(cuts[self._architecture.head.name].outputs) if module in cuts else ALL  # tokens
        parts = (each.read(each.wholes[module], rows).to(dtype).to(device).mul_(each.scaling) for each in adapters)
        total = next(parts)
        for _ in adapters[1:]:
            total += next(parts)
        return total, 1 - sum(adapter.scaling for adapter in adapters)

    def _pairs(self, module: str) -> list[tuple[StoredAdapter, Pair]]:
        return [(each, each.pairs[module]) for each in self._adapters if each.scaling and module in each.pairs]

    def _wholes(self, module: str) -> list[StoredAdapter]:
        return [each for each in self._adapters if each.scaling and module in each.wholes]


def _factors(pairs: Sequence[tuple[StoredAdapter, Pair]], cut: Cut, *, summed: bool) -> tuple[Tensor, Tensor]:
    """The float32 factors [ranks, in_features] and [out_features, ranks] of the sum of the scaled updates.

    If a row of the first is `summed` over, a power of two moves from it to the second, until its magnitudes add up to
    less than 1. No FP16 input can then overflow in between, where infinities would cancel to a NaN in the cache.
    """
    downs, ups = [], []
    for adapter, pair in pairs:
        down = adapter.read(pair.down, ALL, index_of(cut.inputs)).float()
        up = adapter.read(pair.up, index_of(cut.outputs)).float() * pair.scale
        if summed:
            shift = 2.0 ** torch.frexp(down.abs().sum(1)).exponent
            down, up = down / shift[:, None], up * shift
        if not up.abs().max() <= LARGEST:
            raise KodkodError(
                f"At a scaling of {adapter.scaling:g}, {adapter.folder} overflows FP16. Lower its scaling."
            )
        downs.append(down)
        ups.append(up)
    return torch.cat(downs), torch.cat(ups, dim=1)


def _expand(up: Tensor, kernels: Kernels) -> Expand:
    fused = kernels.dtype == torch.float16
    return partial(expand_fused, _moved(up, kernels)) if fused else partial(expand_unfused, _linear(up, kernels))


def _linear(weight: Tensor, kernels: Kernels) -> Linear:
    return OnlyMatrix(kernels.dense([_moved(weight, kernels)], [None]))


def _moved(tensor: Tensor, kernels: Kernels) -> Tensor:
    return tensor.to(kernels.dtype).contiguous().to(kernels.device)
