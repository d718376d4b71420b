"""Continuous batching: first come, first served, within a budget of tokens a step and a pool of pages."""

import contextlib
import itertools
import operator
import time
from collections import deque

from kodkod.engine.schedule.host_pages import HostPages, PageKind
from kodkod.engine.schedule.pages import PagePool, Worth
from kodkod.engine.schedule.plan import NO_EXTRAS, SNAPSHOT_SPACING, Span, StepPlan
from kodkod.engine.schedule.prefixes import Prefixes
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.schedule.states import StateSlots
from kodkod.engine.schedule.windows import WindowPages
from kodkod.protocol.types import MAX_SCORED_ROWS, PAGE_SIZE, Pools, pages_for

_STEPS_AHEAD = 3
"""With overlap, what a step leaves is settled in the next, saved beside the one after, and then free to overwrite."""

_PAGES_AHEAD = 4  # that are kept ready for each reply: enough to outlast the copies of a very long newcomer


class Scheduler:
    """Plans steps. At most one earlier step may be unsettled when `plan` is called.

    Every running sequence is older than every waiting one, and only the youngest is ever preempted. The pool holds a
    whole context, so the oldest always advances and nothing starves.

    Pages are released at once, even if the step in flight writes to them: a device runs steps in order, so whoever
    gets them next writes later.

    With a `prompt_share`, a step in which a reply is under way reads only about so many tokens of prompts.

    With a `short_length`, a step has only sequences within that length or only longer ones, and the two kinds take
    turns. A sequence that crosses it is computed again.

    A sequence's `negative` comes just before it in the queue, and they are preempted and removed together.

    With a second tier, a newcomer whose pages are still being saved or loaded sits out the steps of those that came
    at another time. Requests that came together wait together, or the clock would decide their steps and rounding.
    """

    def __init__(
        self,
        pages: int,
        chunk_size: int,
        max_batch_size: int,
        draft_rows: int = 0,
        pools: Pools | None = None,
        prompt_share: int = 0,
        short_length: int = 0,
    ) -> None:
        self.pool, pools = PagePool(pages), pools or Pools()
        self.windows = WindowPages(pools.window, pools.window_pages, chunk_size) if pools.window else None
        self.states = StateSlots(pools.states, pools.records) if pools.states else None
        self._others = [each for each in (self.windows, self.states) if each is not None]
        self._prefixes = Prefixes(self.pool, self.windows, self.states)
        self._tier: HostPages | None = None
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.batch_slots = min(max_batch_size, chunk_size)  # so that every running sequence can decode in every step
        self.rows = self.batch_slots + draft_rows  # the most decodes in a step. Drafts come on top of `chunk_size`
        assert not 0 < pools.states <= self.batch_slots, "a sequence at the end of a page needs a second slot"
        self.preemptions = 0
        self._chunk_size, self._prompt_share = chunk_size, prompt_share
        self._short_length, self._was_short = short_length, False
        self._occupants: list[Sequence | None] = [None] * self.batch_slots
        self._epochs, self._plans = itertools.count(1), 0
        self._suspects: deque[Sequence] = deque()
        self._short_of_pages = False  # spares each step the prefix search of a request that still cannot fit

    def attach(self, tier: HostPages) -> None:
        """Back the pools with a second tier. After each `plan`, the caller must start its copies."""
        self._tier = tier
        for kind, owner in zip(PageKind, (self, self.windows, self.states), strict=True):
            if owner is not None and tier.backings[kind].usable:
                owner.pool.backing = tier.backings[kind]

    def add(self, sequence: Sequence) -> None:
        pair = _with_negative(sequence)
        assert sum(pages_for(each.limit) for each in pair) <= self.pool.total and len(pair) <= self.batch_slots
        for each in pair:
            each.short_length, each.arrival = self._short_length, self._plans
        self.waiting += pair

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that ended or was cancelled."""
        for each in reversed(_with_negative(sequence)):
            if each.batch_slot is None:
                self.waiting.remove(each)
                self._short_of_pages = False
            else:
                self._vacate(each)

    def owner(self, span: Span) -> Sequence | None:
        """The sequence that a launched span belongs to, unless it was rewound or removed since."""
        sequence = self._occupants[span.batch_slot]
        return sequence if sequence is not None and sequence.epoch == span.epoch else None

    def settle(self, span: Span) -> None:
        """Record that a span with an owner has run. The pages that it filled enter the prefix index.

        A span with a draft is settled once the tokens that it gave are in `sequence.tokens`, and before the next plan.
        What does not match them is taken back.
        """
        sequence = self.owner(span)
        assert sequence is not None
        sequence.scored += len(span.scored)
        end = span.end
        if span.drafted:
            known = sequence.tokens[span.start : -1]
            end = span.start + sum(itertools.takewhile(bool, map(operator.eq, span.tokens, known)))
            end = min(end, len(sequence.tokens) - 1)
        firm = min(end, sequence.firm or end)
        filled = range(sequence.published, firm // PAGE_SIZE)
        for index in filled:
            self.pool.publish(sequence.pages[index], sequence.key(index))
        sequence.published += len(filled)
        for other in self._others:
            other.settle(sequence, filled, firm)
        if end < span.end:
            self._keep(sequence, end)

    def rewind(self, sequence: Sequence, computed: int) -> None:
        """Keep at most `computed` positions in the cache, and disown the sequence's spans in flight.

        Ending, cancelling, preempting, retrying and taking tokens back all come here.
        """
        computed = min(computed, sequence.computed, len(sequence.tokens) - 1)
        if self.states is not None and sequence.firm is None:
            computed -= computed % PAGE_SIZE  # as without a draft, since a GPU's prefill and decode round differently
        self._keep(sequence, computed)
        sequence.epoch = next(self._epochs)
        if (negative := sequence.negative) is not None and negative.batch_slot is not None:
            self.rewind(negative, negative.computed)  # it may have run ahead on a token that no longer counts

    def _keep(self, sequence: Sequence, computed: int) -> None:
        if self.states is not None and sequence.firm and not self.states.holds(sequence, computed):
            computed = min(computed, sequence.firm)
        if computed < sequence.published * PAGE_SIZE:
            sequence.published = computed // PAGE_SIZE
            computed = sequence.published * PAGE_SIZE  # others may be reading the page, so it cannot be rewritten
        if all(other.holds(sequence, computed) for other in self._others):
            for other in self._others:
                other.keep(sequence, computed)
        else:
            count = self._prefixes.within_reach(sequence, min(computed // PAGE_SIZE, sequence.published))
            computed = self._resume(sequence, count)
        # Last page first, so that eviction takes the end of a prefix before its start.
        while len(sequence.pages) > pages_for(computed):
            self.pool.release(sequence.pages.pop())
        sequence.computed = computed
        self._short_of_pages = False

    def retry_alone(self, plan: StepPlan) -> None:
        """Undo a step that raised. Each of its requests gets a step to itself, which shows the one at fault."""
        owned = [(sequence, span) for span in plan.spans if (sequence := self.owner(span)) is not None]
        for sequence, span in owned:
            self.rewind(sequence, span.start)
        self._suspects += dict.fromkeys(sequence.lead for sequence, _ in owned if sequence.lead.batch_slot is not None)

    def plan(self) -> StepPlan:
        """The next step, which may be empty. Its spans count as launched."""
        self._plans += 1
        alone = self._suspects.popleft() if self._suspects else None
        if self._short_length:
            self._restart_crossed()
        if self._tier is not None:
            for each in self.running:
                self._look_for_copies(each)
        self._reserve_pages()
        ready = [each for each in self.running if each.backlog and not each.awaits and alone in (None, each.lead)]
        short = self._turn(ready)
        ready = [sequence for sequence in ready if short in (None, sequence.short)]
        # Decodes are served first, so that a long prompt does not stall the replies under way.
        ready.sort(key=lambda sequence: sequence.backlog > 1)
        queue = iter(ready)
        tokens, rows, drafts = (
            self._budget(ready),
            MAX_SCORED_ROWS,
            self.rows - self.batch_slots if alone is None else 0,
        )
        chosen: list[tuple[Sequence, Span]] = []
        while tokens and (sequence := next(queue, None) or (self._admit() if alone is None else None)):
            if sequence.awaits or short not in (None, sequence.short):
                continue
            if (span := self._launch(sequence, tokens, rows, drafts)) is not None:
                short = sequence.short
                chosen.append((sequence, span))
                tokens -= span.end - span.start - span.drafted
                drafts -= span.drafted
                rows -= len(span.scored)
        for sequence in self.running:
            sequence.draft = []
        chosen.sort(key=lambda pair: not _is_decode(pair[1]))
        row = 0
        for sequence, span in chosen:
            if span.samples:
                row += span.sampled_rows
                sequence.sample_row = row - 1
        spans = [span for _, span in chosen]
        self._was_short = bool(short)
        if self._tier is not None:
            self._save_ahead()
        return StepPlan(spans, sum(map(_is_decode, spans)), bool(short))

    def _look_for_copies(self, sequence: Sequence) -> None:
        """End a sequence's wait if its copies are over, or if only those that came with it would be held up by them."""
        if (tier := self._tier) is None or not sequence.awaits:
            return
        others = (each for each in self.running if each.arrival != sequence.arrival and not each.awaits)
        if sequence.awaits <= max(tier.finished, tier.awaited) or not any(others):
            tier.awaited, sequence.awaits = max(tier.awaited, sequence.awaits), 0  # other ranks may be behind

    def _save_ahead(self) -> None:
        """Have the pages saved that the next steps may evict. A prompt takes all of its own pages as it is admitted."""
        replies = _PAGES_AHEAD * len(self.running)
        self.pool.save_ahead(replies + pages_for(self._chunk_size) // 4)
        if self.windows is not None:
            self.windows.pool.save_ahead(replies + _STEPS_AHEAD * pages_for(self._chunk_size))
        if self.states is not None:
            self.states.pool.save_ahead(replies + _STEPS_AHEAD * (self._chunk_size // SNAPSHOT_SPACING + 1))

    def _restart_crossed(self) -> None:
        for sequence in self.running:
            if sequence.crossed:
                self.rewind(sequence, 0)
                sequence.cross()

    def _turn(self, ready: list[Sequence]) -> bool | None:
        """Whether the step is for short sequences, or None if the first to be launched decides."""
        if self._short_length and any(sequence.short != self._was_short for sequence in ready):
            return not self._was_short
        return None

    def _budget(self, ready: list[Sequence]) -> int:
        """The step's tokens, without drafts."""
        if self._prompt_share and (replies := sum(sequence.generating for sequence in ready)):
            return min(replies + self._prompt_share, self._chunk_size)
        return self._chunk_size

    def _launch(self, sequence: Sequence, tokens: int, rows: int, drafts: int) -> Span | None:
        """A span for as much of a sequence's backlog and draft as fits in `tokens` positions and `rows` scored ones."""
        assert sequence.batch_slot is not None
        start, known = sequence.computed, len(sequence.tokens)
        end = min(sequence.reach, start + tokens)
        unscored = range(max(start, sequence.unscored.start), sequence.unscored.stop)
        if min(end, unscored.stop) - unscored.start > rows:
            end = unscored.start + rows
        if self.windows is not None:
            end = self.windows.grow(sequence, end, spare=len(self.running) - 1)
        if self.states is not None:
            end = self.states.stop(sequence, end) if self.states.room(sequence) else start
        if end == start:
            return None
        draft = self._fit_draft(sequence, drafts) if sequence.draft and start + 1 == end == known else []
        states, extras = ((), NO_EXTRAS) if self.states is None else self.states.launch(sequence, end, len(draft))
        sequence.computed = end + len(draft)
        return Span(
            batch_slot=sequence.batch_slot,
            epoch=sequence.epoch,
            start=start,
            end=sequence.computed,
            tokens=sequence.tokens[start:end] + draft,
            carried_row=sequence.lead.sample_row if start == known else None,
            pages=sequence.pages,
            scored=range(unscored.start, min(end, unscored.stop)),
            samples=known <= end < sequence.limit,
            drafted=len(draft),
            window_pages=None if self.windows is None else sequence.window_pages,
            states=states,
            state_extras=extras,
        )

    def _fit_draft(self, sequence: Sequence, most: int) -> list[int]:
        """As much of the draft as free pages and records hold. Nobody is preempted, or kept waiting, for a guess."""
        known = len(sequence.tokens)
        end = min(known + min(len(sequence.draft), most), sequence.limit - 1)
        if sequence.short:
            end = min(end, self._short_length)
        if self.states is not None:
            others = [other for other in self.running if other.backlog and other is not sequence]
            newcomers = min(len(self.waiting), self.batch_slots - len(self.running))
            end = self.states.draft_end(sequence, end, reserved=self.states.wanted(others) + newcomers)
        if self.windows is not None:
            end = self.windows.grow(sequence, end)
        while len(sequence.pages) * PAGE_SIZE < end and self.pool.free:
            sequence.pages.append(self.pool.allocate())
        return sequence.draft[: max(min(end, len(sequence.pages) * PAGE_SIZE) - known, 0)]

    def _reserve_pages(self) -> None:
        """Give each running sequence its pages, preempting the youngest while they run short."""
        for sequence in self.running:  # preemption only shortens the list from its end
            while sequence.batch_slot is not None and not sequence.awaits and not self._reserve(sequence):
                for youngest in reversed(_with_negative(self.running[-1])):
                    self._vacate(youngest)
                    self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _reserve(self, sequence: Sequence) -> bool:
        """Take pages for the whole backlog, and window pages for its first position. False if they run short."""
        while len(sequence.pages) * PAGE_SIZE < sequence.computed + sequence.backlog:
            if not self.pool.free:
                return False
            sequence.pages.append(self.pool.allocate())
        least = sequence.computed + min(sequence.backlog, 1)
        return self.windows is None or self.windows.grow(sequence, least) == least

    def _admit(self) -> Sequence | None:
        """Give the oldest waiting sequence a batch slot and its longest cached prefix, if there is room."""
        if not self.waiting or len(self.running) == self.batch_slots or self._short_of_pages:
            return None
        sequence = self.waiting[0]
        if sequence.crossed:
            sequence.cross()
        keys = list(itertools.takewhile(self.pool.has, map(sequence.key, range(sequence.reusable_pages))))
        if self._is_being_computed(sequence, len(keys)):
            return None
        sequence.branch = len(keys)
        del keys[self._prefixes.longest(sequence, len(keys)) :]
        fresh = pages_for(len(sequence.tokens)) - len(keys)
        # Leave a page for each sequence that can still grow, or the newcomer would be preempted at once.
        spare = sum(len(other.pages) < pages_for(other.limit - 1) for other in self.running)
        windows_full = self.windows is not None and not self.windows.admits([*self.running, sequence])
        if windows_full or self.pool.cost(keys) + fresh + spare > self.pool.free:
            self._short_of_pages = True
            return None
        if not self._prefixes.fits(sequence, len(keys)):  # until the step in flight gives back what it holds
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.admitted = len(keys) * PAGE_SIZE, time.monotonic()
            sequence.restored_tokens = (len(keys) - self._prefixes.in_first_tier(sequence, len(keys))) * PAGE_SIZE
        self._fill(sequence, keys, fresh)
        sequence.batch_slot = self._occupants.index(None)
        sequence.epoch = next(self._epochs)
        self._occupants[sequence.batch_slot] = sequence
        self.running.append(self.waiting.popleft())
        self._look_for_copies(sequence)
        return sequence

    def _fill(self, sequence: Sequence, keys: list[bytes], fresh: int) -> None:
        """Give a newcomer the prefix that has these keys, and so many pages more."""
        tier = self._tier
        with contextlib.nullcontext() if tier is None else tier.aside(spared=_PAGES_AHEAD * len(self.running)):
            self.pool.claim(keys)  # before window pages are evicted, which share their room in the second tier
            sequence.computed = self._resume(sequence, len(keys))
            sequence.pages.extend(self.pool.hold(keys))
            sequence.pages.extend(self.pool.allocate() for _ in range(fresh))
            sequence.awaits = 0 if tier is None else tier.awaited

    def _resume(self, sequence: Sequence, count: int) -> int:
        """Have window and recurrent layers go on after the first `count` pages. Returns that position."""
        sequence.published = count
        for other in self._others:
            other.resume(sequence, count)
        return count * PAGE_SIZE

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether a running sequence is about to publish this page. Waiting for it lets copies share one prefill."""
        return index < sequence.reusable_pages and any(
            other.published <= index < len(other.request.prompt) // PAGE_SIZE
            and other.key(index) == sequence.key(index)
            for other in self.running
        )

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.batch_slot is not None
        if self.windows is not None:
            self.windows.leave(sequence)
        if self.states is not None:
            self.states.pool.appraise(sequence.passed, Worth.FULL)
        self.rewind(sequence, 0)
        self._occupants[sequence.batch_slot] = None
        sequence.batch_slot, sequence.draft, sequence.awaits = None, [], 0
        self.running.remove(sequence)
        if sequence in self._suspects:
            self._suspects.remove(sequence)


def _with_negative(sequence: Sequence) -> list[Sequence]:
    return [sequence] if sequence.negative is None else [sequence.negative, sequence]


def _is_decode(span: Span) -> bool:
    return len(span.tokens) - span.drafted <= 1
