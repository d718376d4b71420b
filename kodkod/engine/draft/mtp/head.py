"""The `DraftHead` of a model that has an MTP head. The model's own steps keep that head's cache."""

import itertools
import statistics
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kodkod.engine.devices.copies import copy_into, upload
from kodkod.engine.draft.head import DraftHead, SampledStep
from kodkod.engine.draft.mtp.chain import Chain
from kodkod.engine.draft.mtp.own_tokens import LaneVocabularies, OwnTokens
from kodkod.engine.layers.model import Transformer
from kodkod.engine.layers.mtp.layer import DEEPEST, LANES
from kodkod.engine.runner.runner import Runner
from kodkod.engine.runner.trail import TrailWriter
from kodkod.engine.schedule.plan import Span
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE

_MOST_MISSED = 0.125
"""The share of tokens outside the draft vocabulary, as in Chinese text, at which reading all logits costs less."""


class _Source(NamedTuple):
    """A span that samples."""

    span: Span
    owner: Sequence | None
    first_row: int  # among the step's logits


def mtp_head(model: Transformer, runner: Runner, known: int, graphs: bool | None) -> DraftHead | None:
    """The model's head, if `runner` keeps its cache. It guesses among the first `known` ids. `graphs` is `Runner`'s."""
    return None if runner.trail_writer is None else MtpHead(model, runner.trail_writer, known, graphs)


class MtpHead(DraftHead):
    depths = tuple(range(1, 1 + DEEPEST))

    def __init__(self, model: Transformer, writer: TrailWriter, known: int, graphs: bool | None) -> None:
        segment, self._writer = model.segments[-1], writer
        assert segment.mtp is not None and segment.head is not None
        self._mtp, self._lanes = segment.mtp, min(writer.batch_slots, LANES)
        self._first_spare = model.info.cache_size // PAGE_SIZE + 1
        self._vocabularies = LaneVocabularies(
            self._mtp.vocabulary, known, self._lanes, self._mtp.page_states[:, : self._mtp.hidden_size]
        )
        self._has_whole, self._used_whole = not model.rank_group.shared, False
        whole = segment.head.projection if self._has_whole else None
        self._chain = Chain(self._mtp, self._vocabularies, whole, self._lanes, model.info.max_seq_len)
        self._chain.prepare(
            capture=segment.capturable and (segment.device.type == "cuda" if graphs is None else graphs),
            on_cpu_backend=segment.on_cpu_backend and graphs is not False,
        )
        self._own: WeakKeyDictionary[Sequence, OwnTokens] = WeakKeyDictionary()

    def cost(self, depth: int) -> float:
        cut, whole = self._mtp.costs
        return depth * (whole if self._used_whole else cut)

    def forget(self, sequence: Sequence) -> None:
        self._own.pop(sequence, None)

    def guess(self, step: SampledStep, depth: int) -> Tensor | None:
        owned = [(span, owner) for span, owner in zip(step.plan.spans, step.owners, strict=True) if span.samples]
        if not owned:
            return None
        rows = itertools.accumulate((span.sampled_rows for span, _ in owned), initial=0)
        sources = [_Source(*pair, row) for pair, row in zip(owned, rows, strict=False)]
        own = [self._followed(source.owner) for source in sources]
        crowded = len(sources) > self._lanes  # the lanes would keep changing their tokens
        self._used_whole = self._has_whole and (crowded or statistics.fmean(x.missed for x in own) > _MOST_MISSED)
        guesses = step.tokens.new_empty(len(sources), depth)
        for first in range(0, len(sources), self._lanes):
            group = slice(first, first + self._lanes)
            for lane, tokens in enumerate(() if self._used_whole else own[group]):
                self._vocabularies.give(lane, tokens)
            guesses[group] = self._run(sources[group], step.tokens, step.last_rows[group], step.dice[group, :depth])
        return guesses

    def _followed(self, sequence: Sequence | None) -> OwnTokens:
        own = OwnTokens(self._vocabularies.rare)
        if sequence is not None:
            own = self._own.setdefault(sequence, own)
            own.follow(sequence.tokens)
        return own

    def _run(self, sources: list[_Source], tokens: Tensor, last_rows: Tensor, dice: Tensor) -> Tensor:
        """Only the device knows how much of each draft was accepted, and so at which position a lane goes on."""
        tables, count = self._chain.tables, len(sources)
        staged = torch.zeros(tables.shape, dtype=torch.int32, pin_memory=tables.is_cuda)
        shifts, rings = [0] * self._lanes, [0] * self._lanes
        for lane, table in enumerate(staged.numpy()):
            held = 0
            if lane < count:
                span, owner, first_row = sources[lane]
                shifts[lane], rings[lane] = -first_row, self._writer.row_of(span.batch_slot, 0)
                if owner is not None:
                    shifts[lane] += span.end - span.sampled_rows
                    table[: (held := len(span.pages))] = span.pages
            table[held : held + 2] = self._first_spare + lane
        copy_into(tables, staged)
        positions, ring_starts = upload([shifts, rings], torch.int32, tables.device)
        positions[:count] += last_rows
        rows = (positions % self._writer.ring + ring_starts)[:count]
        states = self._writer.trail.recent.index_select(0, rows)
        return self._chain.run(tokens.index_select(0, last_rows), states, positions, dice, whole=self._used_whole)
