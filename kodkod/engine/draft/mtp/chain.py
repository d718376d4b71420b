"""Runs an MTP head on its own guesses.

A *link* makes one guess in each lane, and leaves on the device all that the next link needs. So it is one graph, which
is replayed once for each guess with nothing from the host in between.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kodkod.engine.devices.oom import is_out_of_memory
from kodkod.engine.draft.dice import pick
from kodkod.engine.draft.mtp.own_tokens import LaneVocabularies
from kodkod.engine.layers.mtp.layer import DEEPEST, LANES, Mtp
from kodkod.engine.runner.graphs import matches_eager, recorder_for
from kodkod.engine.schedule.plan import bucket_sizes
from kodkod.kernels.ops.attention import PagedStep
from kodkod.kernels.ops.projection import Projection
from kodkod.kernels.ops.recording.capture import CaptureError
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.protocol.types import PAGE_SIZE, pages_for
from kodkod.system.units import round_up

logger = logging.getLogger(__name__)

_POSITIONS, _SLOTS, _LENGTHS, _DICE = range(4)  # a link's fields in the script, of which the last is four wide


class Chain:
    def __init__(
        self, mtp: Mtp, vocabularies: LaneVocabularies, whole: Projection | None, lanes: int, max_seq_len: int
    ) -> None:
        """`whole` projects to all logits, if this rank can."""
        self._mtp, self._vocabularies, self._whole = mtp, vocabularies, whole
        self._lanes, self._last_position, like = lanes, max_seq_len - 1, mtp.page_states
        integers = partial(torch.zeros, dtype=torch.int32, device=like.device)
        self.tables = integers(lanes, round_up(pages_for(max_seq_len), 16))
        self._states, self._tokens = like.new_zeros(lanes, like.shape[1]), integers(lanes)
        self._script, self._guesses = integers(DEEPEST, _DICE + 4, LANES), integers(lanes, DEEPEST)
        self._script[:, _LENGTHS] = 1
        self._turn = torch.zeros(1, dtype=torch.int64, device=like.device)
        self._ahead = torch.arange(1, 1 + DEEPEST, device=like.device)
        self._links: dict[tuple[int, bool], Work] = {}
        self._buckets: list[int] = []
        self._bind: Callable[[Work], Work] | None = None

    def prepare(self, *, capture: bool, on_cpu_backend: bool) -> None:
        """Capture the links, or have the CPU kernels bind each when it first runs. Only the dummy page is written."""
        if on_cpu_backend:
            from kodkod.engine.runner.cpu_graphs import CpuBinder  # only now, as it imports numba

            self._bind = CpuBinder()
        elif capture:
            try:
                self._links, self._buckets = self._capture(), bucket_sizes(self._lanes)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                logger.warning("Drafting will be slower, since the MTP head's graphs could not be captured: %s", error)

    def run(self, tokens: Tensor, states: Tensor, positions: Tensor, dice: Tensor, *, whole: bool) -> Tensor:
        """Guess what follows the int32 `tokens` [N], as int32 [N, depth], which is valid until the next call.

        `states` [N, hidden] are those before them, and `dice` is int32 [N, depth, 4]. `positions`, int32 [lanes], are
        the states'. They and `tables` must give every lane pages of its own, since any may run as padding.
        """
        (count, depth, _), script = dice.shape, self._script[:, :, : self._lanes]
        self._tokens[:count], self._states[:count] = tokens, states
        ahead = (positions[:, None] + self._ahead).clamp_(max=self._last_position)
        script[:, _POSITIONS], script[:, _LENGTHS] = ahead.T, ahead.T + 1
        script[:, _SLOTS] = (self.tables.gather(1, ahead // PAGE_SIZE) * PAGE_SIZE + ahead % PAGE_SIZE).T
        self._script[:depth, _DICE:].view(depth, LANES, 4)[:, :count] = dice.transpose(0, 1)
        self._turn.zero_()
        key = next((size for size in self._buckets if size >= count), count), whole
        for _ in range(depth):
            if key in self._links:
                self._links[key]()
            elif self._bind is not None:
                self._links[key] = self._bind(partial(self._link, *key))
            else:
                self._link(*key)
        return self._guesses[:count, :depth]

    def _link(self, size: int, whole: bool) -> None:
        fields, vocabularies = self._script.index_select(0, self._turn)[0], self._vocabularies
        positions, slots, lengths = (fields[index, :size] for index in (_POSITIONS, _SLOTS, _LENGTHS))
        step, dice = PagedStep(positions, slots, self.tables[:size], lengths, size, ()), fields[_DICE:].view(-1, 4)
        states = self._mtp(self._tokens[:size], self._states[:size], step)
        rows = self._mtp.for_logits(states)
        if whole:
            assert self._whole is not None
            logits = self._whole.start(rows).values()[0][:, : len(vocabularies.all_words)].float()
            tokens = pick(logits, vocabularies.all_words, dice[:size]).int()[:, None]
        else:
            columns = pick(vocabularies.logits(rows), vocabularies.words[:size], dice[:size])
            tokens = vocabularies.ids[:size].gather(1, columns[:, None])
        self._states[:size].copy_(self._mtp.as_input(states))
        self._tokens[:size].copy_(tokens[:, 0])
        self._guesses[:size].index_copy_(1, self._turn, tokens)
        self._turn.add_(1)

    def _capture(self) -> dict[tuple[int, bool], Work]:
        recorder, links = recorder_for(self._states.device), {}
        for size in reversed(bucket_sizes(self._lanes)):  # largest first: the smaller ones then fit in its memory
            for whole in (False,) if self._whole is None else (True, False):
                work = partial(self._link, size, whole)
                expected = self._tried(work)
                links[size, whole] = recorder.capture(work)
                if not matches_eager(self._tried(links[size, whole]), expected):
                    raise CaptureError(f"replaying a guess for {size} sequences does not give the eager result")
        return links

    def _tried(self, link: Work) -> Tensor:
        """The states that a link leaves, when all lanes start alike."""
        for each in (self._turn, self._tokens, self._states):
            each.zero_()
        link()
        return self._states.to(torch.float32, copy=True)
