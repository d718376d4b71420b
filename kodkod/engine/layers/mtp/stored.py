"""An MTP head as its headers describe it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.embedding import find_embedding
from kodkod.engine.formats.projection import load_projection
from kodkod.engine.formats.registry import find_linears
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.formats.views import add_block_views
from kodkod.engine.layers.block import NODE_BYTES, StoredBlock
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.mtp.layer import LANES, Mtp
from kodkod.engine.layers.mtp.vocabulary import OWN_TOKENS, StoredVocabulary
from kodkod.engine.layers.norm import StoredNorm
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.kernels.ops.costs import unpacking_bytes
from kodkod.models.specs import Architecture, MtpSpec
from kodkod.protocol.types import PAGE_SIZE

_UNSETTLED = 16  # positions, with room to spare: those of the steps in flight, beside their drafts
_STEP_LAUNCHES, _GUESS_LAUNCHES = 30, 50  # beside the block's: in the model's step, and in a guess
_PICKING_COPIES = 6  # of a row of logits
_LAUNCHING_COST = 0.01  # of a guess, as a share of a step


class StoredMtp:
    _block_type: Callable[[Checkpoint, Any, Sharder], StoredBlock] = StoredBlock

    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, spec: MtpSpec, blocks: Sequence[StoredBlock]
    ) -> None:
        """`blocks` are the model's own, whole."""
        add_block_views(checkpoint, spec.block)
        self._architecture, self._blocks = architecture, blocks
        self._block = self._block_type(checkpoint, spec.block, Sharder(Shard()))
        self._fusion, self._state_first = find_linears(checkpoint, [spec.fusion]), spec.state_first
        self._norms = [StoredNorm(checkpoint, norm) for norm in (spec.embedding_norm, spec.state_norm, spec.norm)]
        self._vocabulary = StoredVocabulary(checkpoint, architecture)
        sizes = architecture.vocab_size, architecture.hidden_size
        self._embedding = find_embedding(checkpoint, architecture.embedding, *sizes)
        # Only a recurrent model cannot go back to the middle of a page.
        self._rewind = _UNSETTLED + (0 if architecture.recurrent else PAGE_SIZE)
        self.host_bytes = self._vocabulary.host_bytes
        """What the head takes in system memory, wherever it runs."""

    def beside(self, head: Footprint, work: Workload, draft_rows: int, *, shares_embedding: bool) -> Footprint:
        """The footprint of the model's last part, from that of its `head` alone."""
        costs, hidden, vocab = work.costs, self._architecture.hidden_size, self._architecture.vocab_size
        batch_slots, state = work.sequences - draft_rows, self._architecture.residual_width * costs.item
        lanes = min(batch_slots, LANES)
        chain = replace(work, rows=lanes, sequences=lanes)
        block, table = self._block.footprint(work), 0 if costs.on_gpu else self._embedding.nbytes(costs)
        nodes = _STEP_LAUNCHES * len(bucket_sizes(work.sequences))
        nodes += 2 * (_GUESS_LAUNCHES + self._block.launches) * len(bucket_sizes(lanes))
        recent = (batch_slots * (self._rewind + draft_rows) + 2) * state + 40 * (work.rows + work.sequences)
        guess = chain.projections([self._vocabulary.likely])
        picking = 4 * lanes * vocab * _PICKING_COPIES
        guessing = self._block.footprint(chain).graph_scratch + guess.graph_scratch + picking  # a pool of their own
        lane = OWN_TOKENS * hidden * costs.item + 8 * (
            self._vocabulary.likely.shape[1] + OWN_TOKENS
        )  # its rows, ids and words
        own = Footprint(
            weights=sum(norm.nbytes for norm in self._norms) + table + (0 if costs.on_gpu else self.host_bytes),
            shared_with_first=table if shares_embedding else 0,
            page=state,
            buffers=LANES * block.page + recent + lanes * lane + 4 * vocab,
            graph=guessing + (nodes * NODE_BYTES if costs.on_gpu else 0),
            loading_early=head.weights,  # `usage` takes the weights of a part with pages for unread at that time
        )
        if costs.fused and costs.on_gpu:  # a prompt's tokens are only stored, so no context is unpacked
            block = replace(block, scratch_per_position=0, unpacked=None)
        observing = work.activations(state // costs.item * 8 + 6 * state) + work.projections(self._fusion).then(block)
        decoding = Footprint(scratch=unpacking_bytes(hidden * vocab) + 8 * OWN_TOKENS * hidden)
        total = head.then(observing).then(guess).then(decoding) + own
        return replace(total, graph_scratch=max(head.graph_scratch, observing.graph_scratch))

    def load(self, target: LoadTarget, embedding: Embedding | None) -> Mtp:
        """Reads the head. `embedding` is the model's, if the segment holds all of it."""
        for linear in (*self._fusion, *self._block.linears):
            _check_scales(linear)
        kernels, caches, model = target.kernels, target.caches, self._architecture
        context = replace(caches.context, cache_size=caches.context.cache_size + LANES * PAGE_SIZE)
        block = self._block.load(LoadTarget(kernels, replace(caches, context=context)))
        embedding_norm, state_norm, norm = (each.load(kernels) for each in self._norms)
        if embedding is None:
            embedding = Embedding(self._embedding.load_for_lookup(kernels), kernels.dtype, scale=model.embedding_scale)
        return Mtp(
            embedding=embedding,
            embedding_norm=embedding_norm,
            state_norm=state_norm,
            fusion=load_projection(self._fusion, kernels),
            state_first=self._state_first,
            block=block,
            norm=norm,
            vocabulary=self._vocabulary.load(kernels),
            page_states=torch.zeros(
                caches.pages(False), model.residual_width, dtype=kernels.dtype, device=kernels.device
            ),
            rewind=self._rewind,
            costs=self._costs(),
        )

    def _costs(self) -> tuple[float, float]:
        """`Mtp.costs`, from the bytes that are read."""
        whole, own = self._vocabulary.whole.stored_bytes, self._block.step_bytes + self._fusion[0].stored_bytes
        likely = whole * self._vocabulary.likely.shape[1] / self._architecture.vocab_size
        step = whole + sum(block.step_bytes for block in self._blocks)
        return (own + likely) / step + _LAUNCHING_COST, (own + whole) / step + _LAUNCHING_COST


def _check_scales(linear: StoredLinear) -> None:
    """The head shares the model's kernels. If its weights failed their self-check, the model would lose its graphs."""
    layer = linear.layer
    for suffix in filter(layer.has, linear.format.tensors if linear.format.quantized else ()):
        if layer.dtype(suffix).is_floating_point and not layer.read(suffix).isfinite().all():
            raise layer.damaged(f"its {suffix} is not finite")
