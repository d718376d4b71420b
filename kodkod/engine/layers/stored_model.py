"""A model as its headers describe it: checked against the config and measured, but not yet read."""

import copy
import logging
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.devices.placement import Footprint
from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.projection import streaming_scratch
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.layers.block import StoredBlock
from kodkod.engine.layers.embedding import Embedding
from kodkod.engine.layers.families.gemma4 import StoredGemma4Block
from kodkod.engine.layers.head import StoredHead
from kodkod.engine.layers.interface import LoadTarget, Workload
from kodkod.engine.layers.model import Segment
from kodkod.engine.layers.mtp.stored import StoredMtp
from kodkod.engine.layers.stem import StoredStem
from kodkod.engine.layers.streams.block import StoredStreamBlock
from kodkod.engine.layers.streams.mtp import StoredStreamMtp
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.errors import KodkodError
from kodkod.kernels.dispatch import Kernels
from kodkod.kernels.ops.costs import Costs
from kodkod.models.gemma4 import Gemma4BlockSpec
from kodkod.models.specs import Architecture, BlockSpec
from kodkod.models.streams import StreamBlockSpec, StreamMtpSpec
from kodkod.protocol.types import CacheMode

logger = logging.getLogger(__name__)

_SAMPLES = 5  # parts that a dry run holds at once, beside what the load has read so far

BLOCKS: dict[type, Callable[[Checkpoint, Any, Sharder, Any], StoredBlock]] = {
    BlockSpec: StoredBlock,
    Gemma4BlockSpec: StoredGemma4Block,
    StreamBlockSpec: StoredStreamBlock,
}


class StoredModel:
    """The whole model, or one rank's shard of every part. Part 0 is the embedding, the blocks follow, and the last
    is the head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        shard: Shard | None = None,
        whole: "StoredModel | None" = None,
    ) -> None:
        """Passing the `whole` model makes a shard faster to build, which matters to a plan that tries many."""
        sharder = Sharder(shard or Shard())
        self.architecture, self._hidden = architecture, architecture.hidden_size
        self._checkpoint, self._sharder, self._whole = checkpoint, sharder, whole
        self.mtp: StoredMtp | None = None  # see `with_mtp`
        self._mtp_required = False
        self._head = StoredHead(checkpoint, architecture, sharder)
        self._stem = StoredStem(checkpoint, architecture, self._head.tokens)
        self._blocks: list[StoredBlock] = [
            BLOCKS[type(block)](checkpoint, block, sharder, None if whole is None else whole._blocks[index])
            for index, block in enumerate(architecture.blocks)
        ]
        self.tied, self.host_table_bytes = self._head.tied, self._head.embedding.nbytes(Costs())
        self.layers, self.parts = len(self._blocks), len(self._blocks) + 2
        self.moe_layers = [part for part, block in enumerate(architecture.blocks, 1) if block.mlp.experts]
        """The parts that have experts."""
        self._lenders = {reader + 1: lender + 1 for reader, lender in architecture.lenders.items()}
        self.bound = {part for reader, lender in self._lenders.items() for part in range(lender + 1, reader + 1)}
        """The parts that must be on the device of the one before, since blocks read an earlier one's cache."""
        self.lookup_bytes = 0 if self._stem.per_layer is None else self._stem.per_layer.table.nbytes(Costs())
        """Of the tables beside the embedding's, which a GPU leaves in system memory."""
        self._linears = [linear for block in self._blocks for linear in block.linears]
        self.formats = sorted({linear.format.name for linear in self._linears})
        self.quantized = any(linear.format.quantized for linear in self._linears)

    def with_mtp(self, *, required: bool) -> "StoredModel":
        """The model with its MTP head in the last part, or as it is if it has none that can be used and none is
        `required`. Of several ranks, the first holds the whole head."""
        found = (self._whole or self)._found_mtp
        if isinstance(found, str):
            if required:
                raise _without_mtp(found)
            return self
        other = copy.copy(self)
        other.mtp, other._mtp_required = None if self._sharder.rank else found, required
        return other

    @cached_property
    def _found_mtp(self) -> StoredMtp | str:
        """The MTP head, or why there is none."""
        name, spec = self._checkpoint.folder.name, self.architecture.mtp
        if spec is None:
            return f"kodkod knows no MTP head for {name}'s family, {self.architecture.family}. Use one with a head."
        if not spec.is_among(self._checkpoint):
            reason = f"{name} has no {spec.fusion.name} or other tensors of an MTP head. Use a version that keeps them."
            if spec.promised:
                logger.info(f"Drafting by lookup alone, since {reason}")
            return reason
        try:
            if isinstance(spec, StreamMtpSpec):
                return StoredStreamMtp(self._checkpoint, self.architecture, spec, self._blocks)
            return StoredMtp(self._checkpoint, self.architecture, spec, self._blocks)
        except KodkodError as error:
            return self._unusable_mtp(error)

    def _unusable_mtp(self, error: KodkodError) -> str:
        logger.warning(reason := f"{self._checkpoint.folder.name}'s MTP head cannot be used. {error}")
        return reason

    @cached_property
    def cuts(self) -> dict[str, Cut]:
        """This rank's cut of each matrix. The embedding counts as a matrix whose inputs are the tokens."""
        model, tokens, hidden = self.architecture, self._head.tokens, range(self._hidden)
        ends = {model.embedding: Cut(tokens, hidden), model.head.name: Cut(hidden, tokens)}
        return {linear.layer.name: linear.layer.part for linear in self._linears} | ends

    @cached_property
    def bits_per_weight(self) -> float:
        """The bitrate of the blocks' whole matrices as the files hold them, with scales and permutations."""
        return 8 * sum(x.stored_bytes for x in self._linears) / sum(x.stored_weights for x in self._linears)

    def footprints(
        self, costs: Costs, mode: CacheMode, rows: int, sequences: int, offloaded: int = 0, draft_rows: int = 0
    ) -> tuple[Footprint, ...]:
        """What each part needs for steps of up to `rows` tokens from up to `sequences` sequences. On a GPU, the first
        `offloaded` MoE layers keep their experts on the CPU. `draft_rows` of the sequences are drafted tokens."""
        away = self.moe_layers[:offloaded] if costs.on_gpu else []
        table, work = self._head.embedding.nbytes(costs), Workload(costs, rows, sequences, mode)
        lookup = Footprint(host=table) if costs.on_gpu else Footprint(weights=table, loading=table)
        parts: tuple[Footprint, ...] = (
            lookup + self._stem.footprint(work),
            *(block.footprint(replace(work, offloaded=part in away)) for part, block in enumerate(self._blocks, 1)),
            self._head.footprint(work),
        )
        # Any per-layer inputs stay for the whole of a segment's step, and are copied into its result.
        beside = work.activations(2 * 4 * self.architecture.per_layer_width)
        parts = tuple(replace(each + beside, bound=part in self.bound) for part, each in enumerate(parts))
        if self.mtp is not None:
            last = self.mtp.beside(parts[-1], work, draft_rows, shares_embedding=self._sharder.ranks == 1)
            parts = (*parts[:-1], last)
        if costs.on_cpu_backend:  # a replay's temporaries come in powers of two, and each size of step has its own
            return tuple(replace(part, graph_scratch=4 * part.graph_scratch) for part in parts)
        return parts if costs.on_gpu else tuple(replace(part, graph=0, graph_scratch=0) for part in parts)

    def expert_footprint(self, part: int, costs: Costs, rows: int, sequences: int) -> Footprint:
        """What one of the `moe_layers` takes in system memory when its experts are offloaded."""
        return self._blocks[part - 1].mlp.expert_footprint(Workload(costs, rows, sequences))

    def streaming_scratch(self, costs: Costs, rows: int) -> int:
        """What a GPU needs to multiply the prefill of a block that is on the CPU."""
        return max(streaming_scratch(linear, costs, rows) for linear in self._largest)

    @cached_property
    def _largest(self) -> list[StoredLinear]:
        """The largest matrix of each shape."""
        return list({each.shape: each for each in sorted(self._linears, key=lambda x: x.nbytes(Costs()))}.values())

    def samples(self, span: range) -> list[list[int]]:
        """Parts that have all of a span's kernels among them: two blocks, any of another kind, and the head.

        They come a few at a time, since nearly every block of a GGUF may be of its own kind. Each run starts with the
        last part of the one before, as a block's last product is fused with the next one's norm.
        """
        blocks = [part for part in span if 0 < part < self.parts - 1]
        firsts = {self._blocks[part - 1].kind: part for part in reversed(blocks)}
        chosen = sorted({*blocks[:2], *firsts.values(), *(part for part in span if part == self.parts - 1)})
        runs = (chosen[first : first + _SAMPLES] for first in range(0, max(len(chosen) - 1, 1), _SAMPLES - 1))
        return [sorted({*run, *(self._lenders[part] for part in run if part in self._lenders)}) for run in runs]

    def look_up_sample(self, span: range, kernels: Kernels) -> None:
        """Launches the kernels of a span's embedding, which `samples` leaves out for its size."""
        if 0 in span and not self._shares_table(span):
            self._head.embedding.look_up_sample(kernels)

    def _shares_table(self, parts: Container[int]) -> bool:
        return self.tied and 0 in parts and self.parts - 1 in parts

    def load(self, span: Iterable[int], target: LoadTarget, tick: Callable[[], object], offloaded: int = 0) -> Segment:
        """Reads the parts in `span`, calling `tick` after each. The first `offloaded` of the model's MoE layers keep
        their experts on `target.offload`."""
        kernels, collectives, away = target.kernels, target.collectives, self.moe_layers[:offloaded]
        target = replace(target, lent={})
        embedding, stem, blocks, head = None, None, [], None
        parts = sorted(span, key=lambda part: part < self.parts - 1)  # the head first: see `Footprint.loading_early`
        shared = self._head.embedding.load(kernels) if self._shares_table(parts) else None
        scale = self.architecture.embedding_scale
        for part in parts:
            if part == 0:
                table = self._head.load_table(kernels, head) if shared is None else shared
                embedding = Embedding(table, kernels.dtype, self._head.tokens.start, collectives, scale=scale)
                stem = self._stem.load(target)
            elif part == self.parts - 1:
                head = self._head.load(kernels, shared, collectives)
            else:
                blocks.append(self._blocks[part - 1].load(target if part in away else replace(target, offload=None)))
            tick()
        mtp = None
        if head is not None and self.mtp is not None:
            own = embedding if collectives is None else None
            if collectives is None and embedding is None:  # on the cards of a split, the two share the host's table
                own = Embedding(self._head.embedding.load_for_lookup(kernels), kernels.dtype, scale=scale)
            try:
                mtp = self.mtp.load(target, own)
            except KodkodError as error:  # damage that the headers do not show
                reason = self._unusable_mtp(error)
                if self._mtp_required:
                    raise _without_mtp(reason) from error
        return Segment(
            device=kernels.device,
            capturable=kernels.capturable,
            embedding=embedding,
            blocks=tuple(blocks),
            head=head,
            on_cpu_backend=kernels.on_cpu_backend,
            tables=target.caches.tables,
            mtp=mtp,
            stem=stem,
            per_layer_width=self.architecture.per_layer_width,
        )


def _without_mtp(reason: str) -> KodkodError:
    return KodkodError(f"draft_mode is mtp, but {reason} Or leave draft_mode out, to draft by lookup.")
