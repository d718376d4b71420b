"""A block with several residual streams, and its sparse attention, in plain float32 torch."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kodkod.engine.layers.rotary import rotary_tables
from kodkod.engine.layers.streams.table import NgramTable, StoredNgramTable
from kodkod.kernels.ops.streams import NgramWeights
from kodkod.kernels.reference.sparse import best_blocks, turned_index
from kodkod.kernels.reference.streams import gated_values, stream_norm
from kodkod.models.specs import MatrixSpec, NormSpec
from kodkod.models.streams import NgramSpec, SparseAttentionSpec, StreamBlockSpec, StreamMixerSpec
from kodkod.quantize.forward.attention import Positions, mix_heads, project_heads
from kodkod.quantize.forward.halves import Halves, Trace
from kodkod.quantize.forward.past import Past
from kodkod.quantize.forward.weights import LinearActivations, PlainWeights, norm_weight
from kodkod.quantize.source import SourceModel

_DIGITS = 0, 8, 16, 24  # a `Past` keeps no more than 8 bits of a number exactly


class PlainMixer:
    def __init__(self, source: SourceModel, spec: StreamMixerSpec, device: torch.device) -> None:
        self._spec, self._norm = spec, norm_weight(source, spec, device)
        self._weights = {m: source.weight(m).to(device).float() for m in (spec.down, spec.up, spec.inject) if m}

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's input, from rows that begin with the streams; and the gains of its result, if it has any."""
        spec = self._spec
        normed = stream_norm(x[..., : spec.width], self._norm, spec.eps, spec.streams)
        flat = normed.flatten(-2)
        mixed = (normed * self._times(F.silu(self._times(flat, spec.down)), spec.up).sigmoid().view_as(normed)).sum(-2)
        return mixed, flat[..., :0] if spec.inject is None else 2 * self._times(flat, spec.inject).sigmoid()

    def _times(self, x: Tensor, matrix: MatrixSpec) -> Tensor:
        return F.linear(x, self._weights[matrix])


@dataclass(frozen=True)
class StreamHalves(Halves):
    """Within a half, the rows end in the gains of its result."""

    spec: StreamBlockSpec

    def attention(self, x: Tensor, positions: Positions, past: Past | None) -> Trace:
        if self.spec.ngrams is not None:
            x = self._with_ngrams(self.spec.ngrams, x, past)
        mixed, gains = self._mixers[0](x)
        x = torch.cat([x, gains], -1)
        if isinstance(spec := self.spec.attention, SparseAttentionSpec):
            entry, heads = _attend(self.weights, spec, mixed, positions, past)
            return self._projected(x, [entry], heads)
        return self._mixer(x, mixed, positions, past)

    def mlp(self, x: Tensor) -> Trace:
        mixed, gains = self._mixers[1](x)
        return self._feed_forward(torch.cat([x, gains], -1), mixed)

    @cached_property
    def _mixers(self) -> list[PlainMixer]:
        return [
            PlainMixer(self.source, each, self.weights.device)
            for each in (self.spec.attention_norm, self.spec.mlp_norm)
        ]

    @cached_property
    def _table(self) -> NgramTable:
        assert self.spec.ngrams is not None
        return StoredNgramTable(self.source.checkpoint, self.spec.ngrams).open()

    def _add(self, residual: Tensor, delta: Tensor, norm: NormSpec | None) -> tuple[Tensor, Tensor]:
        width, streams = self.spec.mlp_norm.width, self.spec.mlp_norm.streams
        before, carried, gains = residual.tensor_split([width, -streams], -1)
        total = before + (gains[..., None] * delta[..., None, :]).flatten(-2)
        sizes = (each.detach().norm(dim=-1, keepdim=True).clamp(min=1e-6) for each in (total, gains))
        return torch.cat([total, carried], -1), torch.div(*sizes)

    def _with_ngrams(self, spec: NgramSpec, x: Tensor, past: Past | None) -> Tensor:
        width, tokens, shifts = spec.key.out_features, x.shape[1], torch.tensor(_DIGITS, device=x.device)
        digits = (x[..., width : width + 1].detach().long() + 1) >> shifts & 255
        ids = (_continued(digits.float(), spec.longest - 1, past, "tokens").long() << shifts).sum(-1) - 1
        recent = ids.unfold(1, spec.longest, 1).flip(-1).flatten(0, 1).cpu().numpy()
        embedded = self._table(recent).to(x.device).view(len(x), tokens, -1)
        norms = torch.stack([norm_weight(self.source, norm, x.device) for norm in spec.norms])
        filters = self.weights.plain[spec.filters][:, 0].T
        weights = NgramWeights(self.spec.mlp_norm.streams, norms, filters, spec.norms[0].eps)
        keys, value = (self.weights.unquantized(embedded, matrix) for matrix in (spec.key, spec.value))
        gated, inputs = gated_values(x[..., :width], keys, value, weights)
        inputs = _continued(inputs, (spec.taps - 1) * spec.longest, past, "ngrams")
        taps = (inputs[:, at * spec.longest :][:, :tokens] * factors for at, factors in enumerate(filters))
        return x + F.pad(gated + F.silu(sum(taps, torch.zeros_like(gated))), (0, x.shape[-1] - width))


def _continued(x: Tensor, count: int, past: Past | None, name: str) -> Tensor:
    """x [rows, tokens, width] behind the `count` tokens before it, which are zeros at the start."""
    before = x.new_zeros(len(x), count, x.shape[2])
    if past is None or not count:
        return torch.cat([before, x], 1)
    whole = torch.cat([past.recall(name, before), x], 1)
    past.keep(name, whole[:, -count:])
    return whole


def _attend(
    weights: PlainWeights, spec: SparseAttentionSpec, x: Tensor, positions: Positions, past: Past | None
) -> tuple[LinearActivations, Tensor]:
    entry, q, kv = project_heads(weights, spec.dense, x, positions)
    assert kv is not None
    index = weights.multiply(x.detach(), spec.index).outputs[spec.index].requires_grad_(x.requires_grad)
    mixed = mix_heads(weights, spec.dense, entry, q, kv, past, _bias(weights, spec, index, positions, past))
    return replace(entry, outputs={**entry.outputs, spec.index: index}), mixed


def _bias(
    weights: PlainWeights, spec: SparseAttentionSpec, index: Tensor, positions: Positions, past: Past | None
) -> Tensor:
    """[rows, tokens, all tokens so far]: -inf for the blocks that a token leaves out, and otherwise 0. A choice has no
    gradient, so the index gets the one that it would if its scores were added to the attention's."""
    heads = torch.unflatten(index, -1, (-1, spec.index_norms[0].width))
    keys = heads[:, :, -1] if past is None else past.extend("index", heads[:, :, -1].transpose(0, 1)).transpose(0, 1)
    tables, length = rotary_tables(spec.rope.within(positions.length), positions.length, index.device), keys.shape[1]
    cos, sin = (table[:length, : len(spec.rope.frequencies)] for table in (tables.cos, tables.sin))
    whole, own = length - length % spec.block, slice(length - index.shape[1], length)
    means = keys[:, :whole].reshape(len(keys), whole // spec.block, spec.block, keys.shape[2]).mean(2)
    keys = turned_index(weights.norm(means, spec.index_norms[1]), cos[: whole : spec.block], sin[: whole : spec.block])
    queries = turned_index(weights.norm(heads[:, :, :-1], spec.index_norms[0]), cos[own, None], sin[own, None])
    places = torch.arange(length, device=index.device)
    complete = places[spec.block - 1 :: spec.block] <= places[own, None]
    scores = torch.einsum("rthd,rbd->rthb", queries, keys).relu().sum(2).masked_fill(~complete, -1)
    unseen = complete.expand_as(scores).scatter(-1, best_blocks(scores, spec.kept), False)
    bias = ((scores - scores.detach()) * keys.shape[2] ** -0.5).masked_fill(unseen, -torch.inf)
    return F.pad(bias.repeat_interleave(spec.block, -1), (0, length - whole))
