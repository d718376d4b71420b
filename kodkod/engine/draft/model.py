"""Guesses from a small model, which has a scheduler, a cache and graphs of its own.

Its logits go through the model's own sampler, with the same noise. So two models that agree on the odds draw the same
token, where independent draws would often differ.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kodkod.engine.devices.copies import HostCopy, moved, upload
from kodkod.engine.draft.acceptance import Acceptance
from kodkod.engine.draft.proposer import Proposer
from kodkod.engine.runner.runner import Runner
from kodkod.engine.sampling.params import Ahead
from kodkod.engine.sampling.sampler import Sampler
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE, ModelInfo, Request

_UNKNOWN_LOGIT = -1e4  # for the ids that only the model has


def _prior(run: int) -> float:
    return 0.65 + 0.3 * run / (run + 8)


class _Shadow(Sequence):
    """A sequence as the draft model has read it, with its guesses at the end."""

    def __init__(self, tokens: list[int], salt: bytes, max_seq_len: int, acceptance: Acceptance) -> None:
        super().__init__(Request(0, tuple(tokens[:1]), cache_salt=salt), max_seq_len)
        self.tokens += tokens[1:]
        self.acceptance = acceptance
        self.agreed = self.aged = len(tokens)  # leading tokens that are the sequence's; its length at the last look
        self.run = 0  # of accepted guesses
        self.goal = 0  # positions to have computed. It takes no part in steps beyond them
        self.added = False

    @property
    def backlog(self) -> int:
        return max(self.goal - self.computed, 0)


class DraftModel(Proposer):
    """Proposes with a small model. It reads a sequence only when a draft is wanted, so others cost it nothing."""

    def __init__(self, info: ModelInfo, scheduler: Scheduler, runner: Runner, sampler: Sampler) -> None:
        self._info, self._scheduler, self._runner, self._sampler = info, scheduler, runner, sampler
        self._acceptance = Acceptance(_prior)
        self._shadows: dict[Sequence, _Shadow] = {}
        self._catch_up = 1 + scheduler.rows - scheduler.batch_slots  # unread tokens that fit in the first guess's step

    def chances(self, sequence: Sequence, isolated: bool) -> Iterator[float]:
        if (room := self._info.max_seq_len - len(sequence.tokens)) <= 0:
            self.forget(sequence)
            return iter(())
        if (shadow := self._shadows.get(sequence)) is None:
            tokens, salt = self._own(sequence.tokens), sequence.request.cache_salt
            shadow = _Shadow(tokens, salt, self._info.max_seq_len, self._acceptance.for_reply(isolated))
            self._shadows[sequence] = shadow
        shadow.acceptance.age(len(sequence.tokens) - shadow.aged)
        shadow.aged = len(sequence.tokens)
        return map(shadow.acceptance.rate, range(shadow.run, shadow.run + room))

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        if (shadow := self._shadows.get(sequence)) is not None:
            for hit in [True] * accepted + ([False] if accepted < drafted else []):
                shadow.acceptance.record(shadow.run, hit)
                shadow.run = shadow.run + 1 if hit else 0

    def forget(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) is not None and shadow.added:
            self._scheduler.remove(shadow)

    def lag(self, sequence: Sequence) -> int:
        shadow = self._shadows[sequence]
        if shadow.batch_slot is None:
            keys = map(shadow.key, range((shadow.agreed - 1) // PAGE_SIZE))
            cached = sum(1 for _ in itertools.takewhile(self._scheduler.pool.find, keys))
            return len(sequence.tokens) - cached * PAGE_SIZE
        unread = len(sequence.tokens) - min(shadow.computed, shadow.agreed)
        # The last draft's guesses are as good as read: at least the accepted ones were.
        return unread if unread - max(shadow.computed - shadow.agreed, 0) > self._catch_up else 0

    def read(self, sequences: list[Sequence]) -> int:
        for preempted in [sequence for sequence in self._shadows if sequence.batch_slot is None]:
            self.forget(preempted)
        for sequence in sequences:
            shadow = self._align(sequence)
            shadow.tokens += self._own(sequence.tokens[len(shadow.tokens) :])
            shadow.agreed, shadow.goal = len(shadow.tokens), len(shadow.tokens) - 1
            if not shadow.added:
                self._scheduler.add(shadow)
                shadow.added = True
        plan = self._scheduler.plan()
        if plan.spans:
            self._runner.forward(plan)
            self._runner.synchronize()  # so that the time is not taken for that of a draft
        for span in plan.spans:
            self._scheduler.settle(span)
        for sequence in sequences:
            self._shadows[sequence].goal = 0
        return sum(span.end - span.start for span in plan.spans)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        unread = {}
        for sequence in lengths:
            shadow = self._align(sequence)
            unread[sequence] = self._own(sequence.tokens[len(shadow.tokens) :])
        for _ in range(max(lengths.values(), default=0)):
            self._step(unread, drafts)
            if not (unread := {each: rest for each, rest in unread.items() if len(drafts[each]) < lengths[each]}):
                break
        return drafts

    def _own(self, tokens: list[int]) -> list[int]:
        """The tokens in the draft model's vocabulary. Any id will do for one that it lacks."""
        size = self._info.vocab_size
        return [token if token < size else 0 for token in tokens]

    def _align(self, sequence: Sequence) -> _Shadow:
        """Drop the wrong guesses. The shadow is left with a token to compute, and perhaps without the latest ones."""
        shadow, tokens = self._shadows[sequence], sequence.tokens
        hits = map(operator.eq, shadow.tokens[shadow.agreed :], self._own(tokens[shadow.agreed : len(shadow.tokens)]))
        kept = min(shadow.agreed + sum(itertools.takewhile(bool, hits)), len(tokens) - 1)
        shadow.truncate(kept)
        shadow.tokens += self._own([tokens[kept]])
        if shadow.computed > kept:
            self._scheduler.rewind(shadow, kept)
        if shadow.batch_slot is not None and len(tokens) - shadow.computed <= self._catch_up:
            shadow.truncate(shadow.computed + 1)
        shadow.agreed, shadow.firm = len(shadow.tokens), len(tokens)
        return shadow

    def _step(self, unread: dict[Sequence, list[int]], drafts: dict[Sequence, list[int]]) -> None:
        """One step for these sequences, which adds a guess to the draft of each that has nothing left to read.

        The `unread` tokens go in as a draft that is then accepted, so that the step is one of decodes, with a graph.
        """
        owners: dict[Sequence | None, Sequence] = {self._shadows[sequence]: sequence for sequence in unread}
        for sequence, rest in unread.items():
            shadow = self._shadows[sequence]
            shadow.goal, shadow.draft = len(shadow.tokens), list(rest)
        plan = self._scheduler.plan()
        for sequence in unread:
            self._shadows[sequence].goal = 0
        if not plan.spans:
            return
        logits, rows = self._runner.forward(plan), {}
        for span, end in zip(plan.spans, itertools.accumulate(span.sampled_rows for span in plan.spans), strict=True):
            sequence = owners[self._scheduler.owner(span)]
            if span.samples and span.drafted == len(unread[sequence]):
                rows[sequence] = end - 1
            self._shadows[sequence].tokens += unread[sequence][: span.sampled_rows]
            del unread[sequence][: span.sampled_rows]
        if rows:
            ahead = [Ahead(tuple(drafts[each]), None if drafts[each] else each.mask) for each in rows]
            tokens = self._sampler.sample(self._widened(_select(logits, list(rows.values()))), list(rows), ahead).tokens
            for sequence, token in zip(rows, HostCopy([tokens]).wait()[0].tolist(), strict=True):
                drafts[sequence].append(token)
                self._shadows[sequence].tokens += self._own([token])
        for span in plan.spans:
            self._scheduler.settle(span)

    def _widened(self, logits: Tensor) -> Tensor:
        """The draft model's logits, at the sampler's width and on its device."""
        known = self._sampler.known
        logits = moved(logits[:, :known], self._sampler.device)
        missing = known - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=_UNKNOWN_LOGIT) if missing else logits


def _select(logits: Tensor, rows: list[int]) -> Tensor:
    """These rows of `logits`, which must be in rising order. Consecutive ones are not copied."""
    if rows[-1] - rows[0] == len(rows) - 1:
        return logits[rows[0] : rows[-1] + 1]
    return logits.index_select(0, upload(rows, torch.int64, logits.device))
