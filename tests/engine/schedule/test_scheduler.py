"""The scheduler and its pages. `Simulation` checks the invariants, progress among them, at every step."""

import random

import pytest

from kodkod.engine.schedule.pages import PagePool
from kodkod.protocol.types import PAGE_SIZE
from tests.engine.schedule.simulation import Simulation

CONTEXT = 8 * PAGE_SIZE


@pytest.mark.parametrize("seed", range(24))
def test_random_operations_keep_the_invariants(seed):
    rng = random.Random(seed)
    sizes = rng.choice([8, 10, 30]), rng.choice([3, 50, 700]), rng.choice([1, 3, 8])
    simulation = Simulation(*sizes, seed % 3 > 0, context=CONTEXT, prompt_share=20 * (seed % 2))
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
    simulation = Simulation(pages=16, chunk_size=50, overlap=True)
    simulation.add([1], 100)
    simulation.step()
    simulation.add(range(147), 1)
    assert [simulation.sizes() for _ in range(4)] == [[1, 49], [1, 49], [1, 49], [1]]


def test_prompts_get_their_share_of_a_step_beside_a_reply_and_all_of_it_otherwise():
    simulation = Simulation(pages=30, chunk_size=500, prompt_share=64)
    simulation.add(range(300), 4)
    assert simulation.sizes() == [300]
    simulation.add([7] * 100, 1)
    simulation.add([8] * 700, 1)
    assert [simulation.sizes() for _ in range(5)] == [[1, 64], [1, 36, 28], [1, 64], [500], [108]]


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    simulation = Simulation(overlap=True)
    simulation.add([1], 10)
    large = simulation.add(range(CONTEXT - 5), 5)
    for token in range(40):
        simulation.add([token], 10)
        simulation.step()
    assert large not in simulation.open and large.generated == 5


def test_copies_that_wait_for_a_prefix_go_on_when_its_reader_is_cancelled():
    simulation = Simulation(pages=30, chunk_size=64)
    first, *copies = [simulation.add(range(300), 2) for _ in range(3)]
    assert [simulation.sizes() for _ in range(2)] == [[64], [64]]
    simulation.remove(first)
    simulation.finish()
    assert [copy.cached_tokens for copy in copies] == [128, 256]


def test_a_request_behind_many_copies_waits_only_for_those_before_it():
    simulation = Simulation(pages=30, batch_slots=4)
    for _ in range(16):
        simulation.add(range(70), 5)
    late, steps = simulation.add([9], 1), 0
    while late in simulation.open:
        simulation.add(range(70), 5)
        simulation.step()
        steps += 1
    assert steps <= 16 // 4 * 5 + 2


def test_the_youngest_is_preempted_and_later_finishes():
    simulation = Simulation(overlap=True)
    old, young = simulation.add([1], 400), simulation.add([2], 400)
    while not (young.generated and young.batch_slot is None):
        simulation.step()
    assert old.batch_slot is not None and young.generated == 4 * PAGE_SIZE - 1
    assert simulation.scheduler.preemptions == 1
    simulation.finish()
    assert old.generated == young.generated == 400


@pytest.mark.parametrize("overlap", [False, True])
def test_copies_of_a_prompt_share_one_prefill(overlap):
    simulation = Simulation(pages=30, chunk_size=2048, overlap=overlap)
    copies = [simulation.add(range(200), 5) for _ in range(4)]
    simulation.finish()
    assert [copy.cached_tokens for copy in copies] == [0, 192, 192, 192]


def test_a_page_is_not_reused_after_a_different_prefix():
    simulation = Simulation(pages=30, overlap=True)
    first, second, tail = [1] * PAGE_SIZE, [2] * PAGE_SIZE, [3] * PAGE_SIZE
    simulation.add([*first, *tail, 0], 1)
    simulation.add([*second, 0], 1)
    simulation.finish()
    mixed = simulation.add([*second, *tail, 0], 1)
    simulation.finish()
    assert mixed.cached_tokens == PAGE_SIZE


def test_eviction_takes_the_end_of_a_prefix_first():
    simulation = Simulation(overlap=True)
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


def test_a_key_outlives_any_one_of_the_pages_that_hold_it():
    pool = PagePool(2)
    first, second = pool.allocate(), pool.allocate()
    for page in (first, second):
        pool.publish(page, b"key")
    pool.release(first)
    assert pool.allocate() == first and pool.find(b"key") == second


def test_a_rewind_disowns_the_step_in_flight():
    simulation = Simulation(overlap=True)
    sequence = simulation.add(range(10), 5)
    [span] = simulation.step().spans
    simulation.scheduler.rewind(sequence, 4)
    assert simulation.scheduler.owner(span) is None
    assert [(span.start, span.end) for span in simulation.step().spans] == [(4, 10)]


def test_a_request_waits_for_spare_pages_and_cancelling_it_lets_the_next_in():
    simulation = Simulation(overlap=True)
    simulation.add([1], 400)
    large, small = simulation.add([2] * 7 * PAGE_SIZE, 1), simulation.add([3], 5)
    simulation.step()
    assert list(simulation.scheduler.waiting) == [large, small]
    simulation.remove(large)
    simulation.step()
    assert not simulation.scheduler.waiting
