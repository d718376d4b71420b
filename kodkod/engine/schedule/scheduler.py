"""Continuous batching: first come, first served, within a budget of tokens a step and a pool of pages."""

import itertools
from collections import deque

from kodkod.engine.schedule.pages import PagePool, pages_for
from kodkod.engine.schedule.plan import Plan, Span
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.types import MAX_SCORED_ROWS, PAGE_SIZE


class Scheduler:
    """Plans steps. At most one earlier step may be unsettled when `plan` is called.

    Every running sequence is older than every waiting one, and only the youngest is ever preempted. The pool holds a
    whole context, so the oldest always advances and nothing starves.

    Pages are released at once, even if the step in flight writes to them: a device runs steps in order, so whoever
    gets them next writes later.
    """

    def __init__(self, pages: int, chunk_size: int, max_batch_size: int) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.seats = min(max_batch_size, chunk_size)  # so that every running sequence can decode in every step
        self._chunk_size = chunk_size
        self._seated: list[Sequence | None] = [None] * self.seats
        self._epochs = itertools.count(1)
        self._suspects: deque[Sequence] = deque()
        self._short_of_pages = False  # spares each step the prefix search of a request that still cannot fit

    def add(self, sequence: Sequence) -> None:
        assert pages_for(sequence.limit) <= self.pool.total
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that ended or was cancelled."""
        if sequence.seat is None:
            self.waiting.remove(sequence)
            self._short_of_pages = False
        else:
            self._unseat(sequence)

    def owner(self, span: Span) -> Sequence | None:
        """The sequence that a launched span belongs to, unless it was rewound or removed since."""
        sequence = self._seated[span.seat]
        return sequence if sequence is not None and sequence.epoch == span.epoch else None

    def settle(self, span: Span) -> None:
        """Record that a span with an owner has run. The pages that it filled enter the prefix index."""
        sequence = self.owner(span)
        assert sequence is not None
        sequence.scored += len(span.scored)
        while sequence.published < span.end // PAGE_SIZE:
            self.pool.publish(sequence.pages[sequence.published], sequence.key(sequence.published))
            sequence.published += 1

    def rewind(self, sequence: Sequence, computed: int) -> None:
        """Keep at most `computed` positions in the cache, and disown the sequence's spans in flight.

        This is the only way back: ending, cancelling, preempting, retrying and taking tokens back all come here.
        """
        computed = min(computed, sequence.computed, len(sequence.tokens) - 1)
        if computed < sequence.published * PAGE_SIZE:
            sequence.published = computed // PAGE_SIZE
            computed = sequence.published * PAGE_SIZE  # others may be reading the page, so it cannot be rewritten
        # Last page first, so that eviction takes the end of a prefix before its start.
        while len(sequence.pages) > pages_for(computed):
            self.pool.release(sequence.pages.pop())
        sequence.computed = computed
        sequence.epoch = next(self._epochs)
        self._short_of_pages = False

    def retry_alone(self, plan: Plan) -> None:
        """Undo a step that raised. Each of its sequences gets a step to itself, which shows the one at fault."""
        for span in plan.spans:
            if (sequence := self.owner(span)) is not None:
                self.rewind(sequence, span.start)
                self._suspects.append(sequence)

    def plan(self) -> Plan:
        """The next step, which may be empty. Its spans count as launched."""
        alone = self._suspects.popleft() if self._suspects else None
        self._reserve_pages()
        ready = [sequence for sequence in self.running if sequence.backlog and alone in (None, sequence)]
        # Decodes are served first, so that a long prompt does not stall the replies under way.
        ready.sort(key=lambda sequence: sequence.backlog > 1)
        queue = iter(ready)
        tokens, rows = self._chunk_size, MAX_SCORED_ROWS
        chosen: list[tuple[Sequence, Span]] = []
        while tokens and (sequence := next(queue, None) or (self._admit() if alone is None else None)):
            if (span := self._launch(sequence, tokens, rows)) is not None:
                chosen.append((sequence, span))
                tokens -= span.end - span.start
                rows -= len(span.scored)
        chosen.sort(key=lambda pair: len(pair[1].tokens) > 1)
        for row, sequence in enumerate(sequence for sequence, span in chosen if span.samples):
            sequence.sample_row = row
        spans = [span for _, span in chosen]
        return Plan(spans, sum(len(span.tokens) <= 1 for span in spans))

    def _launch(self, sequence: Sequence, tokens: int, rows: int) -> Span | None:
        """As much of a sequence's backlog as fits in `tokens` positions and `rows` scored ones."""
        assert sequence.seat is not None
        start, known = sequence.computed, len(sequence.tokens)
        end = start + min(sequence.backlog, tokens)
        unscored = sequence.unscored
        scored = range(max(start, unscored.start), min(end, unscored.stop))
        if len(scored) > rows:
            scored = scored[:rows]
            end = scored.stop
        if end == start:
            return None
        sequence.computed = end
        return Span(
            seat=sequence.seat,
            epoch=sequence.epoch,
            start=start,
            end=end,
            tokens=sequence.tokens[start:end],
            carried_row=sequence.sample_row if start == known else None,
            pages=sequence.pages,
            scored=scored,
            samples=known <= end < sequence.limit,
        )

    def _reserve_pages(self) -> None:
        """Give each running sequence the pages for its whole backlog, preempting the youngest while they run short."""
        for sequence in self.running:  # preemption only shortens the list from its end
            while sequence.seat is not None and len(sequence.pages) * PAGE_SIZE < sequence.computed + sequence.backlog:
                if self.pool.free:
                    sequence.pages.append(self.pool.allocate())
                else:
                    youngest = self.running[-1]
                    self._unseat(youngest)
                    self.waiting.appendleft(youngest)

    def _admit(self) -> Sequence | None:
        """Seat the oldest waiting sequence on the longest cached prefix, if there is room."""
        if not self.waiting or len(self.running) == self.seats or self._short_of_pages:
            return None
        sequence = self.waiting[0]
        hits: list[int] = []
        while len(hits) < sequence.reusable_pages and (page := self.pool.find(sequence.key(len(hits)))) is not None:
            hits.append(page)
        if self._is_being_computed(sequence, len(hits)):
            return None
        needed = pages_for(len(sequence.tokens))
        # Leave a page for each sequence that can still grow, or the newcomer would be preempted at once.
        spare = sum(len(other.pages) < pages_for(other.limit - 1) for other in self.running)
        if needed - sum(map(self.pool.is_held, hits)) + spare > self.pool.free:
            self._short_of_pages = True
            return None
        for page in hits:
            self.pool.share(page)
        sequence.pages.extend(hits + [self.pool.allocate() for _ in range(needed - len(hits))])
        sequence.published = len(hits)
        sequence.computed = len(hits) * PAGE_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.seat = self._seated.index(None)
        sequence.epoch = next(self._epochs)
        self._seated[sequence.seat] = sequence
        self.running.append(self.waiting.popleft())
        return sequence

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether a running sequence is about to publish this page. Waiting for it lets copies share one prefill."""
        return index < sequence.reusable_pages and any(
            other.published <= index < len(other.request.prompt) // PAGE_SIZE
            and other.key(index) == sequence.key(index)
            for other in self.running
        )

    def _unseat(self, sequence: Sequence) -> None:
        assert sequence.seat is not None
        self.rewind(sequence, 0)
        self._seated[sequence.seat] = None
        sequence.seat = None
        self.running.remove(sequence)
        if sequence in self._suspects:
            self._suspects.remove(sequence)
