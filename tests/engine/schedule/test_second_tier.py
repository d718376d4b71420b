"""The scheduler with a second tier. `TieredSimulation` checks each copy and each step against the others."""

import random
from collections import Counter

import pytest

from kodkod.engine.devices.placement import Context, Demand
from kodkod.engine.schedule.host_pages import CopyAction, HostPages, PageKind
from kodkod.engine.schedule.pages import PagePool, Worth
from kodkod.protocol.types import PAGE_SIZE
from tests.engine.schedule.simulation import continuation
from tests.engine.schedule.tiered import SIZES, TieredSimulation

KINDS = ["plain", "window", "state", "window and state"]
WINDOW = 100


def simulate(kind, pages, chunk_size=200, batch_slots=1, *, context=None, **options):
    """With the pools that a load would choose."""
    demand = Demand(WINDOW * ("window" in kind), "state" in kind, batch_slots, chunk_size, options.get("draft_rows", 0))
    context = context or pages * PAGE_SIZE
    pools = demand.pools(Context(context, pages * PAGE_SIZE))
    return TieredSimulation(pages, chunk_size, batch_slots, pools=pools, context=context, **options)


def turn(device, tokens, reply=70, **request):
    sequence = device.add(tokens, reply, **request)
    device.finish()
    return sequence


def counts(device, action):
    return Counter(copy.kind for copy in device.copies if copy.action == action)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))])
def test_random_operations_give_the_right_tokens(kind, seed):
    rng = random.Random(seed)
    tier = {"page_bytes": rng.choice([30, 70, 900]), "snapshot_bytes": rng.choice([10, 200])}
    options = {"speed": rng.choice([1, 4, 1000]), "draft_rows": rng.choice([0, 9]), "overlap": seed % 2 == 0}
    device = simulate(kind, 24, rng.choice([70, 200]), rng.choice([1, 3]), **tier, **options)
    stems = [rng.choices(range(1000), k=800) for _ in range(4)]
    for _ in range(400):
        action, running = rng.random(), device.scheduler.running
        if action < 0.2 and len(device.open) < 6:
            prompt = rng.choice(stems)[: rng.choice([64, 190, 500, 700, 700])]
            device.add(prompt + rng.choices(range(1000), k=rng.choice([0, 3])), rng.choice([1, 1, 5, 10, 70]))
        elif action < 0.22 and device.open:
            device.remove(rng.choice(device.open))
        elif action < 0.5:
            device.settle()
            for sequence in running:
                if action < 0.25:
                    sequence.truncate(max(len(sequence.tokens) - rng.choice([1, 300]), len(sequence.request.prompt)))
                    device.scheduler.rewind(sequence, rng.choice([200, 2000]))
                else:
                    sequence.draft = continuation(sequence.tokens, rng.randrange(8)) + [-1] * rng.randrange(3)
        device.step(fail=action > 0.98)
    device.finish()
    roomy = tier == {"page_bytes": 900, "snapshot_bytes": 200}
    assert counts(device, CopyAction.LOAD if roomy else CopyAction.SAVE)


@pytest.mark.parametrize("kind", KINDS)
def test_chats_that_take_turns_in_a_cache_for_one_read_only_their_new_tokens(kind):
    device = simulate(kind, 24, overlap=True)
    chats = [[chat] * 1000 for chat in range(4)]
    for index in range(3):
        for chat in chats:
            sequence = turn(device, [*chat, 5, 6, 7])
            assert sequence.cached_tokens == (index > 0) * ((len(chat) - 1) // PAGE_SIZE * PAGE_SIZE)
            assert sequence.restored_tokens == sequence.cached_tokens
            chat[:] = sequence.tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_that_leaves_out_the_last_reply_goes_on_from_its_prompt(kind):
    device = simulate(kind, 24)
    for chat in range(4):
        turn(device, [chat] * 1000, reply=400)
    assert turn(device, [0] * 1000 + [9] * 50).cached_tokens == 960


def test_what_the_first_tier_supplies_is_not_counted_as_restored():
    device = simulate("plain", 8)
    turn(device, range(5 * PAGE_SIZE + 1), 1)
    turn(device, [7] * 5 * PAGE_SIZE, 1)
    sequence = turn(device, range(5 * PAGE_SIZE + 1), 1)
    assert (sequence.cached_tokens, sequence.restored_tokens) == (5 * PAGE_SIZE, 2 * PAGE_SIZE)


def test_keys_share_nothing():
    device = simulate("plain", 8)
    cached = [turn(device, range(449), 1, cache_salt=salt).cached_tokens for salt in (b"a", b"b", b"c", b"a")]
    assert cached == [0, 0, 0, 448]


def test_pages_of_the_short_factors_never_serve_a_long_sequence():
    device = simulate("plain", 8, short_length=300)
    prompts = range(290), [7] * 500, range(400), [7] * 500, range(290), range(400)
    assert [turn(device, prompt, 1).cached_tokens for prompt in prompts] == [0, 0, 0, 448, 256, 384]


def test_nothing_is_copied_while_the_cache_has_room():
    device = simulate("plain", 100)
    for chat in range(4):
        turn(device, [chat] * 1000)
    assert not device.copies


def test_only_the_windows_at_the_ends_of_a_turn_are_kept():
    device = simulate("window", 80)
    turn(device, range(4000), 500)
    turn(device, [7] * 4000, 1)
    assert 4 <= counts(device, CopyAction.SAVE)[PageKind.WINDOW_PAGE] <= 10


def test_two_chats_swap_through_a_tier_that_is_little_larger_than_one():
    device = simulate("plain", 100, chunk_size=2048, page_bytes=SIZES[PageKind.PAGE] * (100 + 16 + 12))
    cached = [turn(device, [chat] * (99 * PAGE_SIZE + 1), 1).cached_tokens for chat in (1, 2, 1, 2, 1)]
    assert cached == [0, 0, *[99 * PAGE_SIZE] * 3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_goes_on_while_a_newcomers_pages_arrive(kind):
    device = simulate(kind, 60, batch_slots=2, overlap=True, speed=1)
    for chat in range(4):
        turn(device, [chat] * 2500)
    reply = device.add([9], 400)
    while reply.generated < 120:  # it needs a new page while the copies run
        device.step()
    newcomer, device.stalls = device.add([0] * 2500, 1), 0
    while newcomer in device.open:
        device.step()
    assert newcomer.restored_tokens == 2496 and reply.generated > 120 + 39 and device.stalls == 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_steps_of_requests_that_come_together_do_not_depend_on_the_speed_of_copies(kind):
    """A GPU's rounding follows the rows of a step, so seeded replies would not repeat."""

    def steps(speed):
        device, sizes = simulate(kind, 30, batch_slots=3, overlap=True, speed=speed), []
        for chat in range(3):
            turn(device, [chat] * 1500, 1)
        for prompt in ([7] * 100, [8] * 700, [0] * 900):
            device.add(prompt, 20)
        while device.open:
            sizes.append(device.sizes())
        assert counts(device, CopyAction.SAVE)
        return sizes

    assert steps(1) == steps(1000)


@pytest.mark.parametrize("kind", KINDS)
def test_replies_that_drafts_made_side_by_side_are_not_read_again(kind):
    device, rng = simulate(kind, 40, batch_slots=2, overlap=True, draft_rows=16, speed=2), random.Random(0)
    chats = [[chat] * 600 for chat in range(6)]
    for index in range(2):
        sequences = [device.add([*chat, 5], rng.randrange(100, 250)) for chat in chats]
        while device.open:
            device.settle()
            for each in device.scheduler.running:
                each.draft = [*continuation(each.tokens, rng.randrange(8)), -1]
            device.step()
        expected = [index * ((len(chat) - 1) // PAGE_SIZE * PAGE_SIZE) for chat in chats]
        assert [each.cached_tokens for each in sequences] == expected
        chats = [each.tokens for each in sequences]


def test_the_window_where_prompts_part_is_kept_though_it_was_found_on_the_device():
    device = simulate("window", 24)
    turn(device, range(700), 1)
    assert turn(device, edited := [*range(450), 0], 400).cached_tokens == 448
    for chat in range(3):
        turn(device, [chat] * 1000)
    assert turn(device, [*edited, 9]).cached_tokens == 448


def backed(room):
    pool, tier = PagePool(1), HostPages((1, 1, 1), room, 0)
    pool.backing = tier.backings[PageKind.PAGE]
    return pool, tier


def pass_through(pool, names, worth):
    for name in names:
        pool.publish(page := pool.allocate(), bytes([name]), worth)
        pool.release(page)
    pool.release(pool.allocate())


def kept(pool):
    return bytes(name for name in range(128) if pool.has(bytes([name])))


def test_lesser_entries_take_at_most_half_of_the_tier_from_the_others():
    pool, _ = backed(4)
    pass_through(pool, b"ABCD", Worth.FULL)
    pass_through(pool, b"01", Worth.NONE)
    assert kept(pool) == b"ABCD"
    pass_through(pool, b"abcdefg", Worth.SOME)
    assert kept(pool) == b"CDfg"
    pass_through(pool, b"E", Worth.FULL)
    assert kept(pool) == b"CDEg"


def test_the_tier_stops_growing_while_the_system_is_short_of_memory():
    pool, tier = backed(10)
    pass_through(pool, b"AB", Worth.FULL)
    tier.allow(-5)
    pass_through(pool, b"C", Worth.FULL)
    assert kept(pool) == b"BC"
    tier.allow(1)
    pass_through(pool, b"DE", Worth.FULL)
    assert kept(pool) == b"CDE"
