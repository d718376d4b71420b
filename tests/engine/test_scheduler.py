import random
from collections import Counter

import pytest

from kodkod.engine.schedule.pages import PagePool
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.types import MAX_SCORED_ROWS, PAGE_SIZE, Request

CONTEXT = 8 * PAGE_SIZE


def next_token(context):
    return hash(tuple(context)) % 1000


class Simulation:
    """Plays the engine and the device for a scheduler, and checks its invariants at every step."""

    def __init__(self, pages=8, chunk_size=100, max_batch_size=4, overlap=True):
        self.scheduler = Scheduler(pages, chunk_size, max_batch_size)
        self.limits = chunk_size, max_batch_size
        self.overlap = overlap
        self.cache = {}  # (page, offset): token
        self.in_flight = []  # (span, sampled token)
        self.sampled = []
        self.scored = {}
        self.open = []  # oldest first

    def add(self, prompt, max_tokens, **request):
        sequence = Sequence(Request(0, tuple(prompt), max_tokens, **request), CONTEXT)
        self.scheduler.add(sequence)
        self.open.append(sequence)
        self.scored[sequence] = []
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def step(self, fail=False):
        plan = self.scheduler.plan()
        self.check(plan)
        if fail:
            self.settle()
            self.scheduler.retry_alone(plan)
            return plan
        launched = [(span, self.compute(span)) for span in plan.spans]
        self.settle()
        self.in_flight = launched
        self.sampled = [token for span, token in launched if span.samples]
        if not self.overlap:
            self.settle()
        return plan

    def compute(self, span):
        cells = [(span.pages[at // PAGE_SIZE], at % PAGE_SIZE) for at in range(span.end)]
        self.cache.update(zip(cells[span.start :], span.tokens or [self.sampled[span.carried_row]], strict=True))
        context = [self.cache[cell] for cell in cells]
        known = self.scheduler.owner(span).tokens[: span.end]
        assert context[: len(known)] == known
        return next_token(context)

    def settle(self):
        for span, token in self.in_flight:
            if (sequence := self.scheduler.owner(span)) is not None:
                self.scheduler.settle(span)
                self.scored[sequence] += span.scored
                if span.samples:
                    assert token == next_token(sequence.tokens)
                    sequence.tokens.append(token)
                if span.end + span.samples == sequence.limit:
                    request = sequence.request
                    assert self.scored[sequence] == list(range(len(request.prompt) - 1)) * request.score_prompt
                    self.remove(sequence)
        self.in_flight = []

    def check(self, plan):
        scheduler, (chunk_size, max_batch_size) = self.scheduler, self.limits
        assert [*scheduler.running, *scheduler.waiting] == self.open
        assert len({sequence.seat for sequence in scheduler.running}) == len(scheduler.running) <= max_batch_size
        assert not any(sequence.pages for sequence in scheduler.waiting)
        holders = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert set(holders) <= set(range(1, scheduler.pool.total + 1))
        assert scheduler.pool.free == scheduler.pool.total - len(holders)
        counts = [span.end - span.start for span in plan.spans]
        assert sum(counts) <= chunk_size
        assert all(count == 1 for count in counts[: plan.decodes])
        assert all(count > 1 for count in counts[plan.decodes :])
        assert sum(len(span.scored) for span in plan.spans) <= MAX_SCORED_ROWS
        for span in plan.spans:
            written = span.pages[span.start // PAGE_SIZE : (span.end - 1) // PAGE_SIZE + 1]
            assert all(holders[page] == 1 for page in written)

    def finish(self):
        for _ in range(20_000):
            if not self.open:
                break
            self.step()
        assert not self.open
        assert self.scheduler.pool.free == self.scheduler.pool.total


@pytest.mark.parametrize("seed", range(24))
def test_random_operations_keep_the_invariants(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.choice([8, 10, 30]), rng.choice([3, 50, 700]), rng.choice([1, 3, 8]), seed % 3 > 0)
    stems = [rng.choices(range(1000), k=CONTEXT) for _ in range(2)]
    for _ in range(400):
        action = rng.random()
        if action < 0.15 and len(simulation.open) < 8:
            length = rng.choice([1, 60, 63, 64, 65, 128, 129, 190, 400])
            prompt = rng.choice(stems)[:length] + rng.choices(range(1000), k=rng.choice([0, 0, 3]))
            simulation.add(prompt, rng.choice([0, 1, 2, 10, 80, 150]), score_prompt=rng.random() < 0.3)
        elif action < 0.18 and simulation.open:
            simulation.remove(rng.choice(simulation.open))
        elif action < 0.2 and simulation.scheduler.running:
            sequence = rng.choice(simulation.scheduler.running)
            simulation.settle()
            if sequence in simulation.open:
                simulation.scheduler.rewind(sequence, rng.randrange(CONTEXT))
        simulation.step(fail=action > 0.98)
    simulation.finish()


def test_a_long_prompt_does_not_stall_a_reply():
    simulation = Simulation(pages=16, chunk_size=50)
    simulation.add([1], 100)
    simulation.step()
    simulation.add(range(147), 1)
    sizes = [[span.end - span.start for span in simulation.step().spans] for _ in range(4)]
    assert sizes == [[1, 49], [1, 49], [1, 49], [1]]


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    simulation = Simulation()
    simulation.add([1], 10)
    large = simulation.add(range(CONTEXT - 5), 5)
    for token in range(40):
        simulation.add([token], 10)
        simulation.step()
    assert large not in simulation.open and large.generated == 5


def test_the_youngest_is_preempted_and_later_finishes():
    simulation = Simulation()
    old, young = simulation.add([1], 400), simulation.add([2], 400)
    while not (young.generated and young.seat is None):
        simulation.step()
    assert old.seat is not None and young.generated == 4 * PAGE_SIZE - 1
    simulation.finish()
    assert old.generated == young.generated == 400


@pytest.mark.parametrize("overlap", [False, True])
def test_copies_of_a_prompt_share_one_prefill(overlap):
    simulation = Simulation(pages=30, chunk_size=2048, overlap=overlap)
    copies = [simulation.add(range(200), 5) for _ in range(4)]
    simulation.finish()
    assert [copy.cached_tokens for copy in copies] == [0, 192, 192, 192]


def test_a_page_is_not_reused_after_a_different_prefix():
    simulation = Simulation(pages=30)
    first, second, tail = [1] * PAGE_SIZE, [2] * PAGE_SIZE, [3] * PAGE_SIZE
    simulation.add([*first, *tail, 0], 1)
    simulation.add([*second, 0], 1)
    simulation.finish()
    mixed = simulation.add([*second, *tail, 0], 1)
    simulation.finish()
    assert mixed.cached_tokens == PAGE_SIZE


def test_eviction_takes_the_end_of_a_prefix_first():
    simulation = Simulation()
    for prompt in (range(4 * PAGE_SIZE + 1), [7] * 5 * PAGE_SIZE, range(4 * PAGE_SIZE + 1)):
        sequence = simulation.add(prompt, 1)
        simulation.finish()
    assert sequence.cached_tokens == 3 * PAGE_SIZE


def test_blank_pages_go_before_the_least_recently_used():
    pool = PagePool(3)
    first, second = pool.allocate(), pool.allocate()
    for page, key in ((first, b"first"), (second, b"second")):
        pool.publish(page, key)
        pool.release(page)
    pool.share(first)
    pool.release(first)
    assert pool.allocate() not in (first, second)
    assert pool.allocate() == second
    assert (pool.find(b"first"), pool.find(b"second"), pool.free) == (first, None, 1)


def test_a_rewind_disowns_the_step_in_flight():
    simulation = Simulation()
    sequence = simulation.add(range(10), 5)
    [span] = simulation.step().spans
    simulation.scheduler.rewind(sequence, 4)
    assert simulation.scheduler.owner(span) is None
    assert [(span.start, span.end) for span in simulation.step().spans] == [(4, 10)]


def test_a_request_waits_for_spare_pages_and_cancelling_it_lets_the_next_in():
    simulation = Simulation()
    simulation.add([1], 400)
    large, small = simulation.add([2] * 7 * PAGE_SIZE, 1), simulation.add([3], 5)
    simulation.step()
    assert list(simulation.scheduler.waiting) == [large, small]
    simulation.remove(large)
    simulation.step()
    assert not simulation.scheduler.waiting
