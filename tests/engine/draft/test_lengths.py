"""A draft's length follows what is measured. The clock is scripted, so nothing here depends on the machine."""

import itertools
import random
import statistics

import pytest

from kodkod.engine.draft.acceptance import LONGEST_RUN, Acceptance
from kodkod.engine.draft.ngram import Match
from kodkod.protocol.types import Drafting, Request
from tests.engine.draft.scripts import PHRASE, ScriptedHead, drafting_engine
from tests.engine.scripted import GREEDY, digest, run

LONG = {"max_seq_len": 1024}


def copying(context):
    return PHRASE[len(context) % len(PHRASE)]


def coin(context):
    """Every context has occurred before, and what followed it is right half of the time."""
    return 10 + hash(tuple(context)) // 11 % 2


def speed(script, cost, tokens=400, guesser=None, prompt=PHRASE * 2, **options):
    """Against plain steps that cost 1, and the rows of each step."""
    engine, segment, helper = drafting_engine(script, Drafting(), guesser, cost=cost, **LONG | options)
    (reply,) = run(engine, Request(0, prompt, tokens, GREEDY))
    assert len(reply.tokens) == tokens
    return tokens / (segment._clock.now - cost(len(prompt)) + 1), [rows for rows, *_ in segment.batches[1:]], helper


@pytest.mark.parametrize("overlap", [False, True])
def test_cheap_rows_get_the_longest_drafts(overlap):
    gain, rows, _ = speed(copying, lambda rows: 1 + 0.01 * (rows - 1), overlap=overlap)
    assert gain > 7 and max(rows) == 16


def test_drafts_stop_at_a_step_in_the_cost():
    gain, rows, _ = speed(copying, lambda rows: 1 if rows <= 4 else 8, tokens=900)
    assert gain > 3 and rows.count(4) > 0.8 * len(rows)


@pytest.mark.parametrize(("script", "slope"), [pytest.param(copying, 1.1, marks=pytest.mark.slow), (coin, 0.7)])
def test_drafts_that_do_not_pay_are_given_up(script, slope):
    gain, rows, _ = speed(script, lambda rows: 1 + slope * (rows - 1), tokens=900)
    assert gain > 0.97 and rows.count(1) > 0.9 * len(rows)


def test_even_odds_get_short_drafts():
    gain, rows, _ = speed(coin, lambda rows: 1 + 0.1 * (rows - 1))
    assert gain > 1.25 and 2 < sum(rows) / len(rows) < 5


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_first_steps_noise_and_drift_do_not_mislead(seed):
    rng, seen, steps = random.Random(seed), set(), itertools.count()

    def cost(rows):
        slow = 30 if rows not in seen else 5 if rng.random() < 0.1 else rng.uniform(1, 1.3)
        seen.add(rows)
        return (1 + 0.25 * (rows - 1)) * slow * 1.01 ** next(steps)

    _, rows, _ = speed(copying, cost, tokens=900)
    assert 900 / sum(1 + 0.25 * (each - 1) for each in rows) > 2.7  # of the 3.4 that is possible


@pytest.mark.slow
@pytest.mark.parametrize(("guesser", "price"), [(lambda context: 7, 0.2), (digest, 1.2)], ids=["wrong", "slow"])
def test_a_useless_draft_model_is_left_alone(guesser, price):
    gain, *_ = speed(digest, lambda rows: 1, 900, guesser, draft_cost=lambda rows: price)
    assert gain > 0.95


@pytest.mark.parametrize(("guesser", "slope"), [(lambda context: 0, 0.2), (digest, 1.0)], ids=["wrong", "dear rows"])
def test_a_useless_head_is_left_alone(guesser, slope):
    gain, *_ = speed(digest, lambda rows: 1 + slope * (rows - 1), head=ScriptedHead(guesser, 0.1), overlap=True)
    assert gain > 0.97


@pytest.mark.parametrize("tenths_right", [0, 3])
def test_the_fixed_rule_leaves_a_poor_head_alone_though_it_costs_what_it_does_on_a_cpu(tenths_right):
    head = ScriptedHead(lambda context: digest(context) * (hash((1, *context)) % 10 < tenths_right), 0.14)
    gain, *_ = speed(digest, lambda rows: 1 + 0.25 * (rows - 1), head=head, overlap=True, alike_rows=1)
    assert gain > 0.97


@pytest.mark.parametrize("tenths_right", [0, 3, 6])
def test_the_fixed_rule_expects_dear_rows_of_offloaded_experts(tenths_right):
    head = ScriptedHead(lambda context: digest(context) * (hash((1, *context)) % 10 < tenths_right), 0.05)
    options = {"head": head, "alike_rows": 1, "cpu_moe_offload_layers": 1}
    gain, *_ = speed(digest, lambda rows: 1 + 0.7 * (rows - 1), **options)
    assert gain > 0.97


def test_the_fixed_rule_does_not_look_for_drafts_that_it_would_refuse(monkeypatch):
    engine, segment, _ = drafting_engine(copying, Drafting(), alike_rows=1, cache_size=4096)
    monkeypatch.setattr(Match, "follow", None)
    replies = run(engine, *(Request(key, PHRASE * 2, 4, GREEDY) for key in range(32)))
    assert [len(reply.tokens) for reply in replies] == [4] * 32 and len(segment.batches) == 4


def mostly_right(context):
    return digest(context) if hash((1, *context)) % 4 else 0


@pytest.mark.parametrize(("price", "depth", "least"), [(0.02, 5, 2.5), (0.4, 2, 1.1)])
def test_a_head_guesses_as_deep_as_pays(price, depth, least):
    """At three right in four, these depths would give 3.0 and 1.28 if nothing had to be learnt."""
    head = ScriptedHead(mostly_right, price)
    gain, *_ = speed(digest, lambda rows: 1, head=head, overlap=True)
    assert gain > least and abs(statistics.fmean(head.calls) - depth) < 1


def test_a_head_rests_while_lookup_copies():
    head = ScriptedHead(copying, 0.1)
    gain, rows, _ = speed(copying, lambda rows: 1, head=head)
    assert gain > 7 and len(head.calls) < 0.3 * len(rows)


def test_looking_in_vain_takes_little_of_the_time(monkeypatch):
    engine, segment, _ = drafting_engine(lambda context: len(context), Drafting())
    follow = Match.follow

    def slowly(match):
        segment._clock.now += 0.25
        follow(match)

    monkeypatch.setattr(Match, "follow", slowly)
    run(engine, Request(0, (0, 1, 2), 250, GREEDY))
    assert 251 < segment._clock.now < 1.015 * 250


def test_a_draft_model_is_tried_again():
    def guesser(context):
        return digest(context) if len(context) > 200 else 7

    _, rows, _ = speed(digest, lambda rows: 1, 800, guesser, draft_cost=lambda rows: 0.2)
    assert rows[100:150].count(1) > 40 and rows[-20:].count(8) > 10


def test_a_draft_model_reads_no_prompt_that_the_reply_cannot_repay():
    costs = {"draft_cost": lambda rows: 0.1 * rows}
    engine, _, helper = drafting_engine(digest, Drafting(), digest, **LONG, **costs)
    for key, (length, tokens, read) in enumerate([(70, 20, True), (70, 20, True), (600, 20, False), (600, 300, True)]):
        helper.batches.clear()
        run(engine, Request(key, (key,) * length, tokens, GREEDY))
        assert bool(helper.batches) == read


@pytest.mark.slow
def test_a_draft_model_that_is_too_slow_seldom_reads_a_prompt():
    costs = {"cost": lambda rows: 1 if rows == 1 else 0.6 * rows, "draft_cost": lambda rows: 0.3 + 0.2 * rows}
    engine, _, helper = drafting_engine(digest, Drafting(), digest, **LONG, **costs)
    for key in range(14):
        run(engine, Request(key, (key,) * 200, 200, GREEDY))
    assert 2 <= sum(rows > 100 for rows, *_ in helper.batches) <= 3


def test_rows_go_to_the_replies_that_use_them():
    def script(context):
        return copying(context) if context[0] == PHRASE[0] else coin(context)

    engine, *_ = drafting_engine(script, Drafting(), cost=lambda rows: 1 + 0.3 * rows, **LONG)
    good, poor = run(engine, Request(0, PHRASE * 2, 400, GREEDY), Request(1, (10, 11, 11), 40, GREEDY))
    assert good.end.drafts[0] > 300 and sum(poor.end.drafts) < 60


@pytest.mark.parametrize("shortest", [1, 2, 5])
def test_a_lookup_finds_a_longest_match(shortest):
    rng, tokens = random.Random(shortest), [0]
    match = Match(tokens, shortest, Acceptance(lambda run: 0.5))
    for _ in range(150):
        tokens += [rng.choice([0, 0xD800, 300_000]) for _ in range(rng.randint(1, 2))]
        match.follow()
        runs = {
            end: sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, tokens[:end][::-1], tokens[::-1])))
            for end in range(1, len(tokens))
        }
        longest = max(runs.values())
        assert longest < LONGEST_RUN and match.run == (longest if longest >= shortest else 0)
        following = [(tokens[end:] * 4)[:4] for end, run in runs.items() if run == longest]
        assert match.guesses(4) in (following if match.run else [[]])


def test_a_lookup_takes_any_ids_in_a_long_prompt():
    tokens = [0xD800, 0, 0, 300_000, 5, *range(10, 90), 0xD800, 0, 0]
    match = Match(tokens, 2, Acceptance(lambda run: 0.5))
    assert (match.run, match.guesses(2)) == (3, [300_000, 5])
    assert match.after([7, 88, 89], 8) == (2, [0xD800, 0, 0, 7, 88, 89, 0xD800, 0])
