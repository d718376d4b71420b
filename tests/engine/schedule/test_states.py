"""Recurrent state in the scheduler: the records of drafts, and the snapshots that an edit goes back to."""

import random
from itertools import chain

import pytest

from kodkod.engine.devices.placement import Context, Demand
from kodkod.protocol.types import PAGE_SIZE, Pools
from tests.engine.schedule.simulation import Simulation, continuation
from tests.engine.schedule.tiered import TieredSimulation

CONTEXT = 512 * PAGE_SIZE


def simulate(kind=TieredSimulation, *, recurrent=True, batch_slots=32, chunk_size=2048, draft_rows=16, **options):
    sizes = {"batch_slots": batch_slots, "chunk_size": chunk_size, "draft_rows": draft_rows}
    pools = Demand(recurrent=recurrent, **sizes).pools(Context(CONTEXT, CONTEXT))
    return kind(pages=CONTEXT // PAGE_SIZE, pools=pools, **sizes, **options)


def guess(device, sequence, right, wrong):
    device.settle()
    sequence.draft = continuation(sequence.tokens, right) + [-1] * wrong


@pytest.mark.parametrize("sequences", [1, 4])
def test_every_draft_fits_whatever_was_accepted_and_takes_a_slot_only_at_the_end_of_a_page(sequences):
    device, rng, length = simulate(Simulation, batch_slots=2 * sequences), random.Random(0), 16 // sequences
    running = [device.add([index] * (10 + 7 * index), 1000) for index in range(sequences)]
    device.step()
    for _ in range(50):
        for sequence in running:
            guess(device, sequence, right := rng.randint(0, length), length - right)
        spans = device.step().spans
        assert [span.drafted for span in spans] == [length] * sequences
        for span in spans:
            ends = [at % PAGE_SIZE == 0 for at in range(span.start + 2, span.end + 1)]
            assert list(map(bool, span.states[2:])) == ends


@pytest.mark.parametrize(("right", "cached"), [(1, 0), (2, 64), (5, 64)])
def test_a_draft_leaves_a_snapshot_only_if_it_is_right_up_to_the_end_of_the_page(right, cached):
    device = simulate(Simulation)
    first = device.add(range(61), 100)
    device.step()
    guess(device, first, right, 6 - right)
    device.step()
    device.remove(first)
    following = device.add([*first.tokens, 1, 2, 3], 3)
    device.finish()
    assert following.cached_tokens == cached


def test_a_draft_stops_before_the_end_of_a_page_if_no_slot_is_free():
    device = Simulation(pools=Pools(states=3, records=16), chunk_size=200, batch_slots=2, draft_rows=8)
    sequences = [device.add([index] * 60, 30) for index in range(2)]
    device.step()
    for sequence in sequences:
        guess(device, sequence, 4, 0)
    assert [span.end for span in device.step().spans] == [65, 63]
    device.finish()


def test_tokens_that_are_given_after_a_draft_begin_with_a_decode():
    device = simulate(Simulation)
    sequence = device.add(range(10), 40)
    device.step()
    guess(device, sequence, 3, 2)
    device.step()
    sequence.tokens += continuation(sequence.tokens, 9)
    assert (device.sizes(), device.sizes()) == ([1], [9])
    device.finish()


@pytest.mark.parametrize("drafted", [0, 5])
def test_a_token_that_is_taken_back_is_computed_again_in_the_same_way_after_a_draft(drafted):
    device = simulate(Simulation)
    sequence = device.add(range(70), 40)
    while sequence.generated < 7:
        guess(device, sequence, drafted * sequence.generated, 0)
        device.step()
    sequence.truncate(76)
    device.scheduler.rewind(sequence, CONTEXT)
    assert [(span.start, span.end) for span in device.step().spans] == [(64, 76)]


def read(device, prompt, count, rng):
    """Serves a request, with drafts now and then. Returns its text and the tokens of its prompt that were read."""
    sequence, expected = device.add(prompt, count), continuation(prompt, count)
    while device.open:
        if sequence.generated and rng.random() < 0.7:
            device.settle()
            sequence.draft = [*expected[sequence.generated :][: rng.randrange(15)], -1]
        device.step()
    return sequence.tokens, len(prompt) - sequence.cached_tokens


def edits(device, seed, turns):
    """The tokens read for each edit of two chats that take turns. It changes one of the last three messages."""
    rng, pace, counts = random.Random(seed), random.Random(0), []
    chats = [[rng.choices(range(1000), k=rng.choice([40, 1500]))] for _ in range(2)]
    for turn in range(turns):
        for messages in chats:
            messages.append(rng.choices(range(1000), k=rng.choice([5, 60, 300, 700, 2500])))
            prompt = list(chain(*messages))
            text, _ = read(device, prompt, rng.choice([3, 80, 500, 1100]), pace)
            messages.append(text[len(prompt) :][rng.choice([0, 0, 2]) :])  # a template may drop the thoughts
        for messages in chats if turn else ():
            index = len(messages) - rng.randint(1, 3)
            kept = messages[index][: rng.randrange(len(messages[index]))]
            counts.append(read(device, [*chain(*messages[:index]), *kept, -5, *range(20)], 2, pace)[1])
    return counts


@pytest.mark.parametrize(
    ("seed", "turns", "options"),
    [
        (0, 3, {"overlap": True}),
        (1, 3, {"batch_slots": 1, "overlap": True}),
        *(
            pytest.param(seed, 5, options, marks=pytest.mark.slow)
            for seed, options in enumerate(
                [{}, {"batch_slots": 1}, {"batch_slots": 4, "chunk_size": 448}, {"chunk_size": 100, "speed": 1}] * 2, 2
            )
        ),
    ],
    ids=str,
)
def test_an_edit_reads_at_most_512_tokens_more_than_with_attention(seed, turns, options):
    recurrent, plain = (edits(simulate(recurrent=each, **options), seed, turns) for each in (True, False))
    assert max(own - other for own, other in zip(recurrent, plain, strict=True)) <= 512


@pytest.mark.parametrize("batch_slots", [1, 2, 3, 32])
@pytest.mark.parametrize("overlap", [False, True])
def test_snapshots_leave_a_long_prompt_its_whole_chunks(batch_slots, overlap):
    device, sizes = simulate(batch_slots=batch_slots, overlap=overlap), []
    device.add(range(4 * 2048 + 10), 1)
    while device.open:
        sizes += device.sizes()
    assert sizes == [2048] * 4 + [10]


def test_a_short_turn_takes_no_step_for_a_snapshot():
    device = simulate()
    device.add(range(450), 1)
    device.finish()
    device.add(range(650), 1)
    assert (device.sizes(), device.sizes()) == ([192], [10])


def test_without_a_second_tier_a_long_prompt_leaves_another_chat_its_snapshot():
    device = simulate(Simulation, batch_slots=1)
    for prompt in (range(300), range(5, 9000)):
        device.add(prompt, 1)
        device.finish()
    following = device.add(range(320), 1)
    device.finish()
    assert following.cached_tokens == 256
