"""The rows of a greedy or seeded request do not depend on the clock where that could change their bits."""

import random
from dataclasses import replace

import pytest
import torch

from kodkod.engine.sampling import filters
from kodkod.engine.sampling.sampler import Sampler
from kodkod.protocol.types import Drafting, Request, Sampling
from tests.engine.draft.scripts import PHRASE, ScriptedHead, drafting_engine, repeating
from tests.engine.scripted import GREEDY, run

SEEDED = Sampling(seed=5)
REQUEST = Request(0, PHRASE * 2, 60, SEEDED)
COPIES = [Request(key, PHRASE * 4, 30, Sampling(seed=key)) for key in range(2)]  # one waits for the other's first page


def steps(requests, source, *, busy, alike_rows):
    """The rows of each step. A `busy` engine has dear rows and a restless clock, and has served the like before."""
    rng = random.Random(0)
    cost = (lambda rows: rows**2 * rng.uniform(1, 2)) if busy else None
    helpers = {"head": {"head": ScriptedHead(repeating(blur=1))}, "model": {"guesser": repeating(blur=1)}}
    how = {
        "cost": cost,
        "overlap": True,
        "alike_rows": alike_rows,
        "chunk_size": 128 if requests is COPIES else 32,
        **helpers.get(source, {}),
    }
    engine, segment, _ = drafting_engine(repeating(lead=8), Drafting(), **how)
    if busy:
        run(
            engine,
            Request(9, (7, *PHRASE), 40, Sampling(0.001, frequency_penalty=4)),
            Request(8, PHRASE[:9], 20, GREEDY),
        )
        segment.batches.clear()
    run(engine, *requests)
    return segment.batches


@pytest.mark.parametrize(
    ("requests", "source", "alike_rows"),
    [
        ([REQUEST], "lookup", 1),
        ([replace(REQUEST, sampling=GREEDY)], "head", 1),
        ([REQUEST], "model", 1),
        ([REQUEST, replace(REQUEST, id=1, prompt=PHRASE)], "head", 16),
        ([replace(REQUEST, banned_strings=("fox j",))], "lookup", 16),
        (COPIES, "lookup", 16),
        (COPIES, "head", 16),
    ],
    ids=["seeded", "greedy", "draft model", "together", "bans", "copies", "copies with a head"],
)
def test_the_fixed_rule_heeds_neither_the_clock_nor_earlier_requests(requests, source, alike_rows):
    quiet = steps(requests, source, busy=False, alike_rows=alike_rows)
    assert quiet == steps(requests, source, busy=True, alike_rows=alike_rows)
    assert max(logits for *_, logits in quiet) > len(requests) + 1


@pytest.mark.parametrize(("sampling", "alike_rows"), [(Sampling(0.1), 1), (SEEDED, 8)], ids=["no seed", "alike"])
def test_other_requests_follow_the_clock(sampling, alike_rows):
    requests = [replace(REQUEST, sampling=sampling)]
    quiet, busy = (steps(requests, "lookup", busy=busy, alike_rows=alike_rows) for busy in (False, True))
    assert len(quiet) < len(busy)


@pytest.mark.parametrize(("sampling", "most"), [(GREEDY, 4), (SEEDED, 4), (Sampling(), 16)])
def test_a_lone_request_drafts_no_more_rows_than_keep_their_bits(sampling, most):
    engine, segment, _ = drafting_engine(repeating(lead=50), Drafting(), alike_rows=4)
    run(engine, replace(REQUEST, sampling=sampling, max_tokens=120))
    assert max(rows for rows, *_ in segment.batches[1:]) == most


@pytest.mark.parametrize(("seed", "most"), [(5, 1), (None, 5)])
def test_a_rare_sampler_takes_a_seeded_requests_rows_one_by_one(seed, most, monkeypatch):
    """The order in which torch adds up a row depends on the number of rows."""
    rows, sample = [], Sampler._sample
    monkeypatch.setattr(Sampler, "_sample", lambda *given: rows.append(len(given[1])) or sample(*given))
    engine, *_ = drafting_engine(repeating(lead=50), Drafting(dynamic=False))
    (reply,) = run(engine, replace(REQUEST, sampling=Sampling(typical=0.9, seed=seed), max_tokens=11))
    assert max(rows) == most and reply.end.drafts == (8, 0)


def test_top_p_does_not_depend_on_the_order_of_its_sum():
    scores = filters.subtract_max(torch.randn(1, 50_000, generator=torch.Generator().manual_seed(0)))
    ordered = filters.best(scores, scores.shape[1])
    edges = ordered.double().softmax(dim=1).cumsum(dim=1)[0, 1000::1000].float()  # each is a token's very edge
    floors = [
        torch.cat([filters.top_p_floor(order, ordered, edge.view(1, 1)) for edge in edges])
        for order in (scores, ordered, ordered.flip(1))
    ]
    assert torch.equal(floors[0], floors[1]) and torch.equal(floors[0], floors[2])
