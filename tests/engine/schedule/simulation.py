"""Plays the engine and the device for a scheduler, and checks its invariants at every step."""

from collections import Counter
from functools import reduce

from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import MAX_SCORED_ROWS, PAGE_SIZE, Pools, Request


def _after(state, token):
    return hash((state, token))


def continuation(tokens, count):
    state, following = 0, []
    for token in tokens:
        state = _after(state, token)
    for _ in range(count):
        following.append(state % 1000)
        state = _after(state, following[-1])
    return following


def _cell(pages, at):
    return pages[at // PAGE_SIZE], at % PAGE_SIZE


class Simulation:
    """Each cell and slot holds a hash of all the tokens so far, so a stale or a stolen one gives other tokens."""

    def __init__(self, pages=8, chunk_size=100, batch_slots=4, overlap=False, *, pools=None, context=None, **options):
        self.pools, self.overlap, self.chunk_size = pools or Pools(), overlap, chunk_size
        self.scheduler = Scheduler(pages, chunk_size, batch_slots, pools=pools, **options)
        self.context, self.share = context or pages * PAGE_SIZE, options.get("prompt_share")
        self.cells, self.window_cells, self.slots = {}, {}, {0: 0}
        self.drafted = {}  # the token of each record
        self.in_flight, self.sampled, self.computed = [], [], 0
        self.open = []  # oldest first
        self.scored = {}
        self.passed_over = Counter()  # steps in a row in which a sequence that was owed a span got none
        self.retries = 0  # steps that may still go to the sequences of a failed step, one each

    def add(self, prompt, max_tokens, **request):
        sequence = Sequence(Request(0, tuple(prompt), max_tokens, **request), self.context)
        self.scheduler.add(sequence)
        self.open.append(sequence)
        self.scored[sequence] = []
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def step(self, fail=False):
        generating = [each for each in self.scheduler.running if each.backlog == 1 and each.generated]
        plan = self.scheduler.plan()
        self._check_plan(plan)
        self._check_pools(plan)
        self._check_progress(plan, [each for each in generating if each.batch_slot is not None])
        launched = [(span, self._compute(span)) for span in plan.spans]
        self.settle()
        if fail:
            self.scheduler.retry_alone(plan)
            self.retries += len(plan.spans)
            return plan
        self.in_flight, self.sampled = launched, [token for _, tokens in launched for token in tokens]
        if not self.overlap or plan.decode_rows > plan.decodes:
            self.settle()
        return plan

    def sizes(self):
        """Take a step, and give the length of each span."""
        return [span.end - span.start for span in self.step().spans]

    def settle(self):
        for span, tokens in self.in_flight:
            if (sequence := self.scheduler.owner(span)) is None:
                continue
            for token, guess in zip(tokens, [*span.tokens[len(span.tokens) - span.drafted :], None], strict=False):
                sequence.tokens.append(token)
                if token != guess:
                    break
            self.scheduler.settle(span)
            self.scored[sequence] += span.scored
            if (len(sequence.tokens) if tokens else span.end) == sequence.limit:
                prompt = sequence.request.prompt
                assert sequence.tokens[len(prompt) :] == continuation(prompt, sequence.limit - len(prompt))
                assert self.scored[sequence] == list(range(len(prompt) - 1)) * sequence.request.score_prompt
                self.remove(sequence)
        self.in_flight = []

    def finish(self):
        """Everything ends, and every page and slot is free again."""
        for _ in range(20_000):
            if not self.open:
                break
            self.step()
        assert not self.open
        for each in (self.scheduler, self.scheduler.windows, self.scheduler.states):
            assert each is None or each.pool.free == each.pool.total
        assert self.scheduler.states is None or self.scheduler.states.records.free == self.pools.records

    def _compute(self, span):
        states = [self.cells[_cell(span.pages, span.start - 1)] if span.start else 0]
        known = self.scheduler.owner(span).tokens
        for at in range(PAGE_SIZE, min(span.start, len(known)), PAGE_SIZE):  # each page continues the one before
            assert self.cells[_cell(span.pages, at)] == _after(self.cells[_cell(span.pages, at - 1)], known[at])
        if self.pools.states:
            applied = [self.drafted[record] for record in span.state_extras.applied]
            assert reduce(_after, applied, self.slots[span.states[0]]) == states[0]
        for at in range(max(span.start - self.pools.window + 1, 0), span.start, 7):
            assert self.window_cells[_cell(span.window_pages, at)] == self.cells[_cell(span.pages, at)]
        for at, token in enumerate(span.tokens or [self.sampled[span.carried_row]], span.start):
            states.append(_after(states[-1], token))
            self.cells[_cell(span.pages, at)] = states[-1]
            if self.pools.window:
                self.window_cells[_cell(span.window_pages, at)] = states[-1]
        if self.pools.states:
            results = [states[stop] for stop in span.state_extras.stops] + states[-1 - span.drafted :]
            self.slots.update((slot, state) for slot, state in zip(span.states[1:], results, strict=True) if slot)
            self.drafted.update(zip(span.state_extras.recorded, span.tokens[1:][: span.drafted], strict=True))
        self.computed += span.end - span.start
        return [state % 1000 for state in states[len(states) - span.sampled_rows :]]

    def _check_plan(self, plan):
        scheduler = self.scheduler
        assert [*scheduler.running, *scheduler.waiting] == self.open
        assert len({each.batch_slot for each in scheduler.running}) == len(scheduler.running) <= scheduler.batch_slots
        counts = [span.end - span.start - span.drafted for span in plan.spans]
        assert sum(counts) <= self.chunk_size and plan.decode_rows <= scheduler.rows
        assert all(count == 1 for count in counts[: plan.decodes])
        assert all(count > 1 for count in counts[plan.decodes :])
        assert sum(len(span.scored) for span in plan.spans) <= MAX_SCORED_ROWS

    def _check_pools(self, plan):
        """What nobody holds is free, and what a span writes is its own."""
        scheduler = self.scheduler
        assert not any(each.pages or each.window_pages or each.slots for each in scheduler.waiting)
        for owner, table in ((scheduler, "pages"), (scheduler.windows, "window_pages")):
            if owner is not None:
                held = Counter(page for each in scheduler.running for page in getattr(each, table) if page)
                assert owner.pool.free == owner.pool.total - len(held) and max(held, default=0) <= owner.pool.total
                for span in plan.spans:
                    written = getattr(span, table)[span.start // PAGE_SIZE : (span.end - 1) // PAGE_SIZE + 1]
                    assert all(held[page] == 1 for page in written)
        if scheduler.states:
            held = {slot for each in scheduler.running for slot in each.slots.values()}
            assert scheduler.states.pool.free == self.pools.states - len(held)
            used = Counter(slot for span in plan.spans for slot in set(span.states))
            assert all(used[slot] == 1 for span in plan.spans for slot in span.states[1:] if slot)
            assert all(span.states[1] for span in plan.spans)
            written = [record for span in plan.spans for record in span.state_extras.recorded]
            read = [record for span in plan.spans for record in span.state_extras.applied]
            assert len({*written, *read} & {*range(self.pools.records)}) == len(written) + len(read)
            assert not any(span.state_extras.applied for span in plan.spans[plan.decodes :])

    def _check_progress(self, plan, generating):
        """The oldest request and every reply under way take part in each step. The oldest may wait a step for its
        last result, and sequences that need a slot of state take turns."""
        if self.retries:
            self.retries -= 1
            return
        served = {self.scheduler.owner(span) for span in plan.spans}
        self.passed_over = Counter(
            {each: self.passed_over[each] + 1 for each in {*self.open[:1], *generating} - served}
        )
        turns = 2 * self.scheduler.batch_slots if self.pools.states else 0
        assert all(steps <= turns + (each not in generating) for each, steps in self.passed_over.items())
        if self.share and generating:
            read = sum(span.end - span.start for span in plan.spans[plan.decodes :])
            assert read <= self.share + self.scheduler.batch_slots
