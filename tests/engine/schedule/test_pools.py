"""The scheduler with window pages, recurrent state and drafts."""

import random
from functools import partial

import pytest

from kodkod.engine.devices.placement import Context, Demand
from kodkod.engine.schedule.pages import window_reach
from kodkod.protocol.types import PAGE_SIZE, Pools
from tests.engine.schedule.simulation import Simulation, continuation

CONTEXT = 24 * PAGE_SIZE
WINDOW = 100

simulate = partial(Simulation, pages=48, context=CONTEXT)


def tightest(kind, chunk_size, batch_slots):
    pages = window_reach(WINDOW) + -(-chunk_size // PAGE_SIZE) + 1
    return Pools(WINDOW * ("window" in kind), pages, (batch_slots + 1) * ("state" in kind), 18 * ("state" in kind))


@pytest.mark.parametrize("kind", ["plain", "window", "state", "window and state"])
@pytest.mark.parametrize("seed", range(8))
def test_random_operations_give_the_right_tokens_and_return_everything(kind, seed):
    rng = random.Random(seed)
    chunk_size, batch_slots, roomy = rng.choice([30, 200]), rng.choice([1, 3, 6]), seed % 2
    tight = tightest(kind, chunk_size, batch_slots)
    pools = Pools(tight.window, tight.window_pages + 12 * roomy, tight.states * (1 + 2 * roomy), tight.records)
    options = {"pages": rng.choice([24, 60]), "draft_rows": rng.choice([0, 9]), "prompt_share": 64 * (seed % 3 == 0)}
    device = simulate(pools=pools, chunk_size=chunk_size, batch_slots=batch_slots, overlap=seed % 4 > 1, **options)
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
    pools = Demand(WINDOW, batch_slots=1, chunk_size=128).pools(Context(CONTEXT, CONTEXT))
    assert pools.window_pages == 9
    device = simulate(pools=pools, pages=24, chunk_size=128, batch_slots=1)
    sequence = device.add(range(1000), 500)
    while device.open:
        device.step()
        assert sum(map(bool, sequence.window_pages)) <= 6
    assert device.computed == 1499


def test_a_window_that_would_save_nothing_shares_the_pages():
    assert Demand(4096, batch_slots=4, chunk_size=2048).pools(Context(8192, 8192)) == Pools()


@pytest.mark.parametrize("pools", [Pools(WINDOW, 30), Pools(states=5)], ids=["window", "state"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_retry_and_the_next_turn_reuse_the_prefix(pools, overlap):
    device = simulate(pools=pools, chunk_size=200, batch_slots=1, overlap=overlap)
    first = device.add(range(700), 400)
    device.finish()
    edited = device.add([*range(699), 5, 6], 1)
    device.finish()
    following = device.add([*first.tokens, 1, 2, 3], 1)
    device.finish()
    assert (edited.cached_tokens, following.cached_tokens) == (640, 1088)


def test_a_prefix_that_is_computed_again_stays_cached_for_the_following_turns():
    """After an edit, the pages before it have the keys of idle ones, which a full cache evicts."""
    device = Simulation(
        pages=64, chunk_size=2048, pools=Demand(recurrent=True, batch_slots=4).pools(Context(4096, 4096))
    )
    edited = [*range(1900), 7, *range(1901, 3400)]
    cached = []
    for prompt in (range(3000), *(edited[:length] for length in range(3000, 3401, 100))):
        sequence = device.add(prompt, 70)
        device.finish()
        cached.append(sequence.cached_tokens)
    assert cached[2:] == [2944, 3072, 3136, 3264]


def test_a_shared_system_prompt_gets_a_snapshot_once_it_is_seen_to_be_shared():
    device, cached = simulate(pools=Pools(states=8), chunk_size=2048), []
    for question in range(3):
        sequence = device.add([*range(300), *[question] * 200], 1)
        device.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 256]


def test_copies_of_a_prompt_share_one_recurrent_prefill():
    device = simulate(pools=Pools(states=8), chunk_size=2048)
    copies = [device.add(range(200), 5) for _ in range(4)]
    device.finish()
    assert [copy.cached_tokens for copy in copies] == [0, 192, 192, 192]


def test_a_rejected_draft_costs_a_recurrent_model_no_recomputation():
    device = simulate(pools=Pools(states=8, records=12), batch_slots=1, draft_rows=6)
    sequence = device.add(range(61), 20)
    device.step()
    sequence.draft = [*continuation(sequence.tokens, 3), -1, -1]
    (span,) = device.step().spans
    assert (span.drafted, sequence.generated) == (5, 5)
    assert [(span.start, span.end) for span in device.step().spans] == [(65, 66)]


@pytest.mark.parametrize("recurrent", [False, True], ids=["window", "state"])
def test_a_reply_that_always_drafts_leaves_room_for_a_newcomer(recurrent):
    demand = Demand(WINDOW * (not recurrent), recurrent, batch_slots=2, chunk_size=64, draft_rows=40)
    pools = demand.pools(Context(CONTEXT, 2 * CONTEXT))
    device = simulate(pools=pools, chunk_size=64, batch_slots=2, draft_rows=40)
    drafting = device.add([1], 1000)
    device.step()
    newcomer = device.add(range(120), 20)  # it needs a new slot or page to begin, at 64 and at 128
    for _ in range(2 + 20):
        drafting.draft = [-1] * 40
        assert device.step().spans[0].drafted
    assert newcomer.generated == 20
