"""The final norm and the projection to logits."""

from dataclasses import dataclass, replace

from torch import Tensor

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.embedding import StoredEmbedding, find_embedding
from kodkod.engine.formats.projection import load_projection, loading_scratch, product_scratch
from kodkod.engine.formats.registry import find_linear, has_linear
from kodkod.engine.layers.interface import Workload
from kodkod.engine.layers.norm import Norm, StoredNorm
from kodkod.engine.layers.streams.mixer import StoredMixingNorm
from kodkod.engine.sharding.exchange import Collectives, Gathered, Join, alone, gather_values
from kodkod.engine.sharding.shards import Sharder
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.offload.packed_table import HeadTable
from kodkod.kernels.offload.table import HostTable
from kodkod.kernels.ops.costs import Costs
from kodkod.kernels.ops.projection import Normed, Product, Projection, Ready, Residual, unwrapped
from kodkod.kernels.ops.streams import Injected
from kodkod.models.specs import Architecture
from kodkod.models.streams import StreamMixerSpec
from kodkod.protocol.types import MAX_SCORED_ROWS

_SCORING_COPIES = 2  # float32 logits and their log-softmax
_SAMPLER_COPIES = 9  # penalties, a sort with int64 indices, sums and noise
_FUSED_SAMPLER_COPIES = 2  # its scores, and its list of the tokens near a cut


@dataclass(frozen=True)
class Head:
    norm: Norm
    projection: Projection
    vocab_size: int
    join: Join
    softcap: float | None = None

    def __call__(self, residual: Tensor, delta: Product | None, rows: Tensor) -> Tensor:
        """Float32 logits [R, vocab_size] for the int32 `rows` [R] of residual + delta. Ranks after the first get only
        their own columns."""
        if rows.shape[0] == 0:
            return residual.new_empty(0, self.vocab_size)
        _, product = self.norm(Residual(residual.index_select(0, rows)), _chosen(delta, rows), self.projection)
        logits = self.join(product).values()[0].float()
        return logits if self.softcap is None else (logits / self.softcap).tanh_().mul_(self.softcap)


def finished(delta: Product | None) -> Product | None:
    """`delta` with its product computed, so that it can be read twice."""
    if isinstance(delta, Injected):
        return Injected(Ready(delta.product.values()), delta.gains)
    product, norm = unwrapped(delta)
    if product is None:
        return None
    return Ready(product.values()) if norm is None else Normed(Ready(product.values()), norm)


def _chosen(delta: Product | None, rows: Tensor) -> Product | None:
    if isinstance(delta, Injected):
        result, gains = (x.index_select(0, rows) for x in (delta.product.values()[0], delta.gains))
        return Injected(Ready((result,)), gains)
    product, norm = unwrapped(delta)
    if product is None:
        return None
    chosen = Ready((product.values()[0].index_select(0, rows),))
    return chosen if norm is None else Normed(chosen, norm)


class StoredHead:
    """The head and the embedding, which replaces a tied head. A rank holds the same tokens of both."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, sharder: Sharder) -> None:
        self._matrix = matrix = architecture.head
        self._softcap = architecture.softcap
        hidden, vocab = matrix.in_features, matrix.out_features
        self.embedding = find_embedding(checkpoint, architecture.embedding, vocab, hidden)
        norm, self._width = architecture.norm, architecture.residual_width
        self._mixer = StoredMixingNorm(checkpoint, norm) if isinstance(norm, StreamMixerSpec) else None
        self._norm = self._mixer or StoredNorm(checkpoint, norm)
        # Converters store a head of its own and leave the tie flag set, so a stored head wins.
        self._linear = None
        if has_linear(checkpoint, matrix.name) or not architecture.tied:
            self._linear = find_linear(checkpoint, matrix.name, hidden, vocab)
        elif self.embedding.packed is not None:  # kernels lay a quantized matrix out by inputs, and a table by tokens
            self._linear = self.embedding.packed
        self.tied = self._linear is None
        self._tied_packed = not self.tied and self._linear is self.embedding.packed
        self._samples = sharder.rank == 0
        self._runs: tuple[range, ...] = (range(vocab),)
        if sharder.ranks > 1:
            self._runs = sharder.features("vocabulary", vocab, 1 if self._linear is None else self._linear.format.block)
            cut = Cut(range(hidden), self._runs[sharder.rank])
            self.embedding = StoredEmbedding(replace(self.embedding.layer, cut=cut))
            self._linear = None if self._linear is None else self._linear.cut(cut)
        self.tokens = self._runs[sharder.rank]

    def footprint(self, work: Workload) -> Footprint:
        costs, rows, sequences = work.costs, work.rows, work.sequences
        own = len(self.tokens)
        vocab = self._matrix.out_features if self._samples else own
        logit_rows = min(sequences + MAX_SCORED_ROWS, rows)
        row = (own + gather_values(self._runs)) * costs.item
        # The product's temporaries are gone by the time its logits are scored and sampled.
        linears = [] if self._linear is None else [self._linear]
        multiplying = product_scratch(linears, costs, logit_rows)
        copies = logit_rows * _SCORING_COPIES + sequences * _SAMPLER_COPIES if self._samples else logit_rows
        projection = (self.embedding if self._linear is None else self._linear).nbytes(costs)
        # The library lays a float32 matrix out anew, so a tied head is then a copy.
        shared = self._linear is None and costs.plain_item(self.embedding.dtype.itemsize) == 2
        saved = self.embedding.nbytes(costs) if shared or self._serves_lookups(costs) else 0
        fused_copies = _FUSED_SAMPLER_COPIES if self._samples and costs.on_gpu and costs.fused else 0
        mixing = Footprint() if self._mixer is None else self._mixer.footprint(replace(work, rows=logit_rows))
        return mixing + Footprint(
            weights=self._norm.nbytes + projection,
            scratch=logit_rows * row + max(multiplying, 4 * vocab * copies) + 3 * 4 * rows * self._width,
            shared_with_first=saved,
            loading_early=loading_scratch(linears, costs) if linears else (0 if shared else projection),
            buffers=4 * vocab * (sequences + 1) if self._samples else 0,  # the sampler's token counts, and its noise
            graph=4 * vocab * sequences * (1 + fused_copies),  # a replay leaves its logits in the first
            graph_scratch=sequences * (row + (8 if self._softcap else 4) * vocab)
            + product_scratch(linears, costs, sequences),
        )

    def load_table(self, kernels: Kernels, head: Head | None) -> Tensor | HostTable:
        """The embedding, for lookups. `head` is the loaded head, if it is on the same device."""
        table = None
        if head is not None and self._serves_lookups(kernels.costs):
            table = HeadTable.of(head.projection, len(self.tokens))
        return self.embedding.load_for_lookup(kernels) if table is None else table

    def _serves_lookups(self, costs: Costs) -> bool:
        return self._tied_packed and costs.on_cpu_backend

    def load(self, kernels: Kernels, table: Tensor | None, collectives: Collectives | None) -> Head:
        """Reads the head. `table` is the embedding, if this segment already holds it."""
        if self._linear is not None:
            projection = load_projection([self._linear], kernels)
        else:
            projection = kernels.dense([self.embedding.load(kernels) if table is None else table], [None])
        join = alone if collectives is None else Gathered(collectives, self._runs, wanted=self._samples)
        return Head(self._norm.load(kernels), projection, self._matrix.out_features, join, self._softcap)
