"""The scheduler with window pages, recurrent state and drafts, against a device that remembers whole contexts."""

import random
from collections import Counter

import pytest

from kodkod.engine.placement import Context, Demand
from kodkod.engine.schedule.pages import window_reach
from kodkod.engine.schedule.scheduler import Scheduler
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.types import PAGE_SIZE, Pools, Request

CONTEXT = 24 * PAGE_SIZE
WINDOW = 100


def after(state, token):
    return hash((state, token))


def state_of(tokens):
    state = 0
    for token in tokens:
        state = after(state, token)
    return state


def continuation(tokens, count):
    state, following = state_of(tokens), []
    for _ in range(count):
        following.append(state % 1000)
        state = after(state, following[-1])
    return following


class Device:
    """Each cell and slot holds a hash of all the tokens so far, so a stale or a stolen one gives other tokens."""

    def __init__(self, pools, pages=48, chunk_size=100, seats=4, draft_rows=0, overlap=False):
        self.scheduler = Scheduler(pages, chunk_size, seats, draft_rows, pools)
        self.pools, self.overlap, self.chunk_size = pools, overlap, chunk_size
        self.cells, self.window_cells, self.slots = {}, {}, {0: 0}
        self.in_flight, self.sampled, self.open, self.computed = [], [], [], 0

    def add(self, prompt, max_tokens):
        self.open.append(Sequence(Request(0, tuple(prompt), max_tokens), CONTEXT))
        self.scheduler.add(self.open[-1])
        return self.open[-1]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def step(self, fail=False):
        plan = self.scheduler.plan()
        self.check(plan)
        launched = [(span, self.compute(span)) for span in plan.spans]
        self.settle()
        if fail:
            self.scheduler.retry_alone(plan)
            return plan
        self.in_flight, self.sampled = launched, [token for _, tokens in launched for token in tokens]
        if not self.overlap or plan.decode_rows > plan.decodes:
            self.settle()
        return plan

    def compute(self, span):
        def cell(pages, at):
            return pages[at // PAGE_SIZE], at % PAGE_SIZE

        states = [self.cells[cell(span.pages, span.start - 1)] if span.start else 0]
        if self.pools.states:
            assert self.slots[span.states[0]] == states[0]
        for at in range(max(span.start - WINDOW + 1, 0), span.start, 7) if self.pools.window else ():
            assert self.window_cells[cell(span.window_pages, at)] == self.cells[cell(span.pages, at)]
        for at, token in enumerate(span.tokens or [self.sampled[span.carried_row]], span.start):
            states.append(after(states[-1], token))
            self.cells[cell(span.pages, at)] = states[-1]
            if self.pools.window:
                self.window_cells[cell(span.window_pages, at)] = states[-1]
        self.slots.update(zip(span.states[1:], states[-1 - span.drafted :], strict=False))
        self.computed += span.end - span.start
        return [state % 1000 for state in states[len(states) - span.sampled_rows :]]

    def settle(self):
        for span, tokens in self.in_flight:
            if (sequence := self.scheduler.owner(span)) is not None:
                for token, guess in zip(tokens, [*span.tokens[len(span.tokens) - span.drafted :], None], strict=False):
                    sequence.tokens.append(token)
                    if token != guess:
                        break
                self.scheduler.settle(span)
                if len(sequence.tokens) == sequence.limit and tokens:
                    prompt = list(sequence.request.prompt)
                    assert sequence.tokens[len(prompt) :] == continuation(prompt, sequence.generated)
                    self.remove(sequence)
        self.in_flight = []

    def check(self, plan):
        scheduler = self.scheduler
        assert plan.decode_rows <= scheduler.rows
        assert sum(span.end - span.start - span.drafted for span in plan.spans) <= self.chunk_size
        if scheduler.windows:
            held = Counter(page for sequence in self.open for page in sequence.window_pages if page)
            assert scheduler.windows.pool.free == self.pools.window_pages - len(held)
            for span in plan.spans:
                assert all(held[span.window_pages[at // PAGE_SIZE]] == 1 for at in (span.start, span.end - 1))
        if scheduler.states:
            held = {slot for sequence in self.open for slot in sequence.slots.values()}
            assert scheduler.states.pool.free == self.pools.states - len(held)
            used = Counter(slot for span in plan.spans for slot in set(span.states))
            assert all(used[slot] == 1 for span in plan.spans for slot in span.states[1:])

    def finish(self):
        for _ in range(20_000):
            if not self.open:
                break
            self.step()
        assert not self.open
        for each in (self.scheduler, self.scheduler.windows, self.scheduler.states):
            assert each is None or each.pool.free == each.pool.total


def tightest(kind, chunk_size, seats):
    pages = window_reach(WINDOW) + -(-chunk_size // PAGE_SIZE) + 1
    return Pools(WINDOW * ("window" in kind), pages, (seats + 1) * ("state" in kind))


@pytest.mark.parametrize("kind", ["plain", "window", "state", "window and state"])
@pytest.mark.parametrize("seed", range(8))
def test_random_operations_give_the_right_tokens_and_return_everything(kind, seed):
    rng = random.Random(seed)
    chunk_size, seats, roomy = rng.choice([30, 200]), rng.choice([1, 3, 6]), seed % 2
    tight = tightest(kind, chunk_size, seats)
    pools = Pools(tight.window, tight.window_pages + 12 * roomy, tight.states * (1 + 2 * roomy))
    device = Device(pools, rng.choice([24, 60]), chunk_size, seats, rng.choice([0, 9]), overlap=seed % 4 > 1)
    stems = [rng.choices(range(1000), k=CONTEXT) for _ in range(2)]
    for _ in range(300):
        action, running = rng.random(), device.scheduler.running
        if action < 0.1 and len(device.open) < 8:
            prompt = rng.choice(stems)[: rng.choice([1, 63, 64, 65, 190, 500, 700])]
            device.add(prompt + rng.choices(range(1000), k=rng.choice([0, 3])), rng.choice([1, 10, 150, 300]))
        elif action < 0.11 and device.open:
            device.remove(rng.choice(device.open))
        elif action < 0.5:
            device.settle()
            for sequence in running:
                if action < 0.14:
                    sequence.truncate(max(len(sequence.tokens) - rng.choice([1, 5, 300]), len(sequence.request.prompt)))
                    device.scheduler.rewind(sequence, CONTEXT)
                else:
                    sequence.draft = continuation(sequence.tokens, rng.randrange(8)) + [-1] * rng.randrange(3)
        device.step(fail=action > 0.98)
    device.finish()


def test_a_window_layer_holds_only_its_window():
    pools = Demand(WINDOW, seats=1, chunk_size=128).pools(Context(CONTEXT, CONTEXT))
    assert pools.window_pages == 9
    device = Device(pools, 24, 128, 1)
    sequence = device.add(range(1000), 500)
    while device.open:
        device.step()
        assert sum(map(bool, sequence.window_pages)) <= 6
    assert device.computed == 1499


def test_a_window_that_would_save_nothing_shares_the_pages():
    assert Demand(4096, seats=4, chunk_size=2048).pools(Context(8192, 8192)) == Pools()


@pytest.mark.parametrize("pools", [Pools(WINDOW, 30), Pools(states=5)], ids=["window", "state"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_retry_and_the_next_turn_reuse_the_prefix(pools, overlap):
    device = Device(pools, chunk_size=200, seats=1, overlap=overlap)
    first = device.add(range(700), 400)
    device.finish()
    edited = device.add([*range(699), 5, 6], 1)
    device.finish()
    following = device.add([*first.tokens, 1, 2, 3], 1)
    device.finish()
    assert (edited.cached_tokens, following.cached_tokens) == (640, 1088)


def test_a_shared_system_prompt_gets_a_snapshot_once_it_is_seen_to_be_shared():
    device, cached = Device(Pools(states=8), chunk_size=2048), []
    for question in range(3):
        sequence = device.add([*range(300), *[question] * 200], 1)
        device.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 256]


def test_copies_of_a_prompt_share_one_recurrent_prefill():
    device = Device(Pools(states=8), chunk_size=2048)
    copies = [device.add(range(200), 5) for _ in range(4)]
    device.finish()
    assert [copy.cached_tokens for copy in copies] == [0, 192, 192, 192]


def test_a_rejected_draft_costs_a_recurrent_model_no_recomputation():
    device = Device(Pools(states=8), seats=1, draft_rows=6)
    sequence = device.add(range(61), 20)
    device.step()
    sequence.draft = [*continuation(sequence.tokens, 3), -1, -1]
    (span,) = device.step().spans
    assert (span.drafted, sequence.generated) == (5, 5)
    assert [(span.start, span.end) for span in device.step().spans] == [(65, 66)]
