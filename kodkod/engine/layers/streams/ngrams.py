"""Embeddings of n-grams, added to the streams. The host looks them up, which cuts a graph in two."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.layers.interface import CachedTensors, LoadTarget, Workload
from kodkod.engine.layers.norm import StoredNorm, StoredPlain
from kodkod.engine.layers.streams.history import History
from kodkod.engine.layers.streams.table import NgramTable, StoredNgramTable
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.recording.graph_break import on_host
from kodkod.kernels.ops.streams import NgramWeights
from kodkod.models.streams import NgramSpec

LAUNCHES = 12
_LOOKUP_BYTES = 24  # for each value that the host decodes


@dataclass(frozen=True)
class Ngrams:
    kernels: Kernels
    spec: NgramSpec
    table: NgramTable
    entry: Projection  # to the keys and the value
    weights: NgramWeights
    history: History
    inputs: Tensor  # the pool of the convolution's inputs
    tokens: Tensor  # that of the tokens, each plus 1

    def __call__(self, total: Tensor, tokens: Tensor, step: PagedStep) -> Tensor:
        """The float32 streams `total`, with what the int32 `tokens` [T] add to them."""
        spec, count, (gathers, keeps) = self.spec, len(tokens), self.history.sizes(len(tokens), step)
        facts, embedded = self.history.facts(tokens, step), self.inputs.new_empty(count, spec.key.in_features)
        routes = tokens.new_empty(gathers + count * spec.taps + 3 * keeps, dtype=torch.int64)
        gathered, taps, sources, targets, kept = routes.split_with_sizes([gathers, count * spec.taps, *[keeps] * 3])

        def look_up() -> None:
            known = facts.cpu().numpy().astype(np.int64)
            own = self.history.routes(count, known, step)
            ids = self.tokens.index_select(0, torch.from_numpy(own.gathered).to(routes.device)).cpu().numpy()
            ids[:count] = known[:count] + 1
            newest_first = own.windows[:, ::-1]
            tapped = newest_first[:, :: spec.longest][:, spec.taps - 1 :: -1]
            lists = own.gathered, tapped.flatten(), own.sources, own.targets, ids[own.sources]
            routes.copy_(torch.from_numpy(np.concatenate(lists)))
            embedded.copy_(self.table(ids[newest_first[:, : spec.longest]] - 1).to(embedded.dtype))

        on_host(look_up)
        inputs = self.inputs.index_select(0, gathered)
        total = self.kernels.add_ngrams(total, self.entry, embedded, self.weights, inputs, taps.view(count, -1))
        self.inputs.index_copy_(0, targets, inputs.index_select(0, sources))
        self.tokens.index_copy_(0, targets, kept)
        return total

    def cached(self) -> CachedTensors:
        return CachedTensors(by_slot=(self.history.by_slot(self.inputs), self.history.by_slot(self.tokens)))

    def with_kernels(self, kernels: Kernels) -> Self:
        return replace(self, kernels=kernels)


class StoredNgrams:
    """Every rank has the whole layer."""

    def __init__(self, checkpoint: Checkpoint, spec: NgramSpec) -> None:
        self._spec, self._table = spec, StoredNgramTable(checkpoint, spec)
        self.linears = find_linears(checkpoint, (spec.key, spec.value))
        self._norms = [StoredNorm(checkpoint, norm) for norm in spec.norms]
        self._filters = StoredPlain(checkpoint, spec.filters, spec.plain[spec.filters])

    def footprint(self, work: Workload) -> Footprint:
        spec, costs, width = self._spec, work.costs, self._spec.key.out_features
        token = width * costs.item + 8
        small = sum(norm.nbytes for norm in self._norms) + self._filters.nbytes
        held = Footprint(weights=small, buffers=2 * token, state=spec.reach * token, record=token)
        # The keys, the convolution's inputs, and the streams before and after.
        row = width * (12 + costs.item * (3 if costs.fused else 16)) + spec.key.in_features * costs.item
        row += 0 if costs.on_gpu else spec.key.in_features * _LOOKUP_BYTES
        earlier = 2 * (spec.reach + 1) * token  # as gathered and as kept. A prefill's pieces are few
        routed = Footprint(scratch=(work.sequences + 8) * earlier, graph_scratch=work.sequences * earlier)
        return held + routed + work.activations(row) + work.projections(self.linears)

    def load(self, target: LoadTarget) -> Ngrams:
        spec, kernels, pools, width = self._spec, target.kernels, target.caches.pools, self._spec.key.out_features
        norms = torch.stack([norm.read(kernels.device) for norm in self._norms])
        filters = self._filters.read(kernels.device)[:, 0].T.contiguous()
        history = History(spec.reach, pools.states, pools.records)
        return Ngrams(
            kernels=kernels,
            spec=spec,
            table=self._table.open(),
            entry=load_projection(self.linears, kernels),
            weights=NgramWeights(width // spec.value.out_features, norms, filters, spec.norms[0].eps),
            history=history,
            inputs=norms.new_zeros(history.rows, width, dtype=kernels.dtype),
            tokens=norms.new_zeros(history.rows, dtype=torch.int64),
        )
