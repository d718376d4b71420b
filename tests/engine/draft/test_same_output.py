"""Drafting never changes a reply. The scripted models' logits depend on every cached token, so no slip goes unseen."""

import itertools
import logging
import random
from collections import defaultdict
from dataclasses import replace
from functools import cache

import pytest
import torch

from kodkod.engine.devices.copies import HostCopy
from kodkod.protocol.types import Constraint, Drafting, Failed, Reasoning, Request, Sampling
from tests import tiny
from tests.engine.draft.scripts import PHRASE, TOKENIZER, ScriptedHead, drafting_engine, outcome, repeating, totals
from tests.engine.scripted import GREEDY, Reply, continuation, digest, drain, run

slow = pytest.mark.slow

FIXED = Drafting(tokens=5, dynamic=False)
PROMPT = PHRASE * 2
WARM = Sampling(temperature=0.8, seed=1)

SAMPLINGS = {
    "greedy": GREEDY,
    "seeded": WARM,
    "truncated": replace(WARM, top_k=20, top_p=0.95, min_p=0.01, typical=0.99, banned_tokens=(PHRASE[3],)),
    "penalties": replace(WARM, repetition_penalty=1.1, frequency_penalty=0.4, presence_penalty=0.2),
    "ranged penalties": replace(GREEDY, frequency_penalty=1.5, penalty_range=30, penalty_decay=8),
    "dry": replace(GREEDY, dry_multiplier=0.8, dry_allowed_length=4, dry_sequence_breakers=(".",)),
    "mirostat": replace(WARM, temperature=1.1, mirostat=True, mirostat_tau=5, mirostat_eta=1),
    "adaptive": replace(WARM, adaptive_target=0.7, adaptive_decay=0.3),
    "xtc": replace(WARM, xtc_probability=0.3, xtc_threshold=0.002),
}
RULES = {
    "regex": {"constraints": (Constraint("regex", r"(The [a-w ]{1,22}\.)+"),)},
    "banned strings": {"banned_strings": ("brown fox j", "ps.T")},
    "stop string": {"stop_strings": ("brown f",)},
    "stop token": {"stop_tokens": (PHRASE[6],), "min_tokens": 15},
    "healing": {"token_healing": True, "prompt": PROMPT[:-3]},
    "budget": {"reasoning": Reasoning("<think>", "</think>", open=True, budget=9)},
    "loop": {"loop_window": 2 * len(PHRASE), "max_tokens": 150, "sampling": GREEDY},
    "scored": {"score_prompt": True},
    "short": {"max_tokens": 4, "sampling": GREEDY},
    "full context": {"prompt": PHRASE * (236 // len(PHRASE)), "max_tokens": None},
}
CASES = {name: {"sampling": sampling} for name, sampling in SAMPLINGS.items()} | RULES
REQUESTS = [
    replace(Request(key, PROMPT, 44, WARM, logprobs=key % 3), **case) for key, case in enumerate(CASES.values())
]


@cache
def expected():
    return [outcome(reply) for reply in run(drafting_engine(repeating())[0], *REQUESTS)]


@pytest.mark.parametrize(
    ("mode", "overlap"),
    [
        ("ngram", True),
        ("model", False),
        ("head", True),
        *(pytest.param(*case, marks=slow) for case in [("ngram", False), ("model", True), ("head", False)]),
    ],
)
def test_every_sampler_and_rule_gives_the_same_reply_with_one_wait_a_step(mode, overlap, monkeypatch):
    guesser = repeating(blur=1) if mode == "model" else None
    head = ScriptedHead(repeating(blur=1)) if mode == "head" else None
    engine, *_ = drafting_engine(repeating(), FIXED, guesser, head=head, overlap=overlap, max_batch_size=3)
    waits, wait = [], HostCopy.wait
    with monkeypatch.context() as patch:
        patch.setattr(HostCopy, "wait", lambda copy: waits.append(copy) or wait(copy))
        replies = run(engine, *REQUESTS)
    assert mode == "model" or 0.9 * engine.passes < len(waits) <= engine.passes  # a draft model waits for its guesses
    for name, reply, wanted in zip(CASES, replies, expected(), strict=True):
        assert outcome(reply) == wanted, name
        assert 0 < reply.end.drafts[0] <= reply.end.completion_tokens, name
    assert min(totals(replies)) > 100


def test_each_case_changes_the_reply():
    """Or the test above would show nothing about it."""
    texts = {name: "".join(output.text for output in each[1]) for name, each in zip(CASES, expected(), strict=True)}
    assert texts.pop("scored") == texts["seeded"] and len(set(texts.values())) == len(texts)
    assert {each[2].cause for each in expected()} == {"stop_token", "stop_string", "max_new_tokens", "loop_detected"}


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=slow) for seed in range(3, 12))])
def test_random_traffic_under_preemption(seed):
    rng = random.Random(seed)
    draft, guesser = replace(FIXED, dynamic=seed % 4 > 1, tokens=9), repeating(blur=1) if seed % 2 else None
    small = {"max_seq_len": 128, "cache_size": 192} if seed % 4 == 3 else {}
    options = {"cache_size": 320, "chunk_size": rng.choice([17, 200]), "max_batch_size": 4, "draft_info": small}
    options["head"] = ScriptedHead(repeating(blur=1)) if seed % 6 in (2, 4) else None
    engine, *_ = drafting_engine(repeating(), draft, guesser, overlap=seed % 3 == 1, **options)
    requests, replies, cancelled, preempted = [], defaultdict(Reply), set(), False
    for step in itertools.takewhile(lambda step: step < 60 or engine.busy, range(2000)):
        if step < 2 or (step < 60 and rng.random() < 0.05):
            sampling = replace(rng.choice(list(SAMPLINGS.values())), seed=len(requests))
            sampling = WARM if step < 2 else sampling  # these keep pace, and so outgrow the cache together
            prompt = (step, *PHRASE * 9)[: rng.choice([1, 63, 64, 120]) if step > 1 else 60]
            bans = rng.choice([(), ("brown fox j",)]) if step > 1 else ()
            length = rng.randint(0, 30) if step > 1 else 100
            requests.append(Request(len(requests), prompt, length, sampling, banned_strings=bans))
            engine.submit(requests[-1])
        if rng.random() < 0.03 and len(requests) > 3:
            engine.cancel(key := rng.choice(requests[2:]).id)
            cancelled.add(key)
        for event in engine.step():
            replies[event.id].add(event)
        preempted |= any(sequence.generated for sequence in engine._scheduler.waiting)
    drain(engine, replies)
    kept = [request for request in requests if request.id not in cancelled]
    for request, plain in zip(kept, run(drafting_engine(repeating())[0], *kept), strict=True):
        assert outcome(replies[request.id]) == outcome(plain)
    assert preempted and min(totals(replies[request.id] for request in kept)) > 0
    if guesser is not None:
        own = engine._drafter.proposer._scheduler
        assert (own.running, own.pool.free) == ([], own.pool.total)


def test_counts_of_a_reply_that_only_copies():
    engine, segment, _ = drafting_engine(repeating(lead=50), FIXED)
    (reply,) = run(engine, Request(0, PROMPT, 16, GREEDY))
    # The prompt's step gives a token, each full draft six, and the limit leaves room for two more guesses.
    assert [tokens for tokens, *_ in segment.batches] == [len(PROMPT), 6, 6, 3]
    assert (reply.end.drafts, reply.tokens) == ((12, 0), list(PROMPT[:16]))
    assert run(drafting_engine(repeating())[0], Request(0, PROMPT, 2))[0].end.drafts is None


def test_a_draft_model_draws_with_the_models_noise():
    """Independent draws from these odds would all but never agree."""
    engine, _, helper = drafting_engine(repeating(lead=0), FIXED, repeating(lead=0))
    (reply,) = run(engine, Request(0, PROMPT, 97, Sampling(seed=3)))
    assert reply.end.drafts == (80, 0)
    # It reads each token once, and after the prompt only in steps of decodes.
    assert sum(tokens for tokens, *_ in helper.batches) == len(PROMPT) + 95
    assert all(tokens == rows for tokens, rows, _ in helper.batches[1:])


@pytest.mark.parametrize("name", [*SAMPLINGS, "regex", "budget"])
def test_a_right_draft_is_taken_whole_in_its_step(name):
    """A row that supposed the wrong penalties, state or mask would either change the reply, or cut the draft short."""
    request = REQUESTS[list(CASES).index(name)]
    tokens = [token for output in expected()[request.id][1] for token in output.tokens]
    head = ScriptedHead(lambda context: [*PROMPT, *tokens, *[0] * 9][len(context)])
    engine, *_ = drafting_engine(repeating(), replace(FIXED, match_min=99), head=head, overlap=True)
    (reply,) = run(engine, replace(request, max_tokens=25))
    assert (reply.tokens, reply.end.drafts, engine.passes) == (tokens[:25], (20, 0), 5)


@pytest.mark.parametrize("sampling", [Sampling(seed=3), Sampling(0.6, min_p=0.3, seed=3)])
def test_a_head_guesses_with_the_models_noise(sampling):
    engine, *_ = drafting_engine(repeating(lead=0), FIXED, head=ScriptedHead(repeating(lead=0)))
    assert run(engine, Request(0, PROMPT, 37, sampling))[0].end.drafts == (30, 0)


def test_a_head_goes_on_from_the_last_token_that_counts():
    """Its third guess is always wrong, so each step gives three tokens if the next block starts in the right place."""

    def guesser(context):
        return 0 if (len(context) - len(PROMPT)) % 3 == 0 else digest(context)

    engine, *_ = drafting_engine(digest, replace(FIXED, match_min=99), head=ScriptedHead(guesser), overlap=True)
    requests = [Request(key, (key, *PROMPT[1:]), 31, GREEDY) for key in range(3)]
    for request, reply in zip(requests, run(engine, *requests), strict=True):
        assert reply.tokens == continuation(digest, request.prompt, 31) and reply.end.drafts[0] == 20
    assert engine.passes == 11


def test_a_row_that_was_drawn_under_another_mask_is_not_taken(monkeypatch):
    monkeypatch.setattr("kodkod.engine.output.reply.Reply.masks_ahead", lambda self, guesses: [None] * len(guesses))
    request = REQUESTS[list(CASES).index("regex")]
    (reply,) = run(drafting_engine(repeating(), FIXED, head=ScriptedHead(repeating()))[0], request)
    assert outcome(reply) == expected()[request.id] and reply.end.drafts[0] > 0


def test_a_fault_of_a_head_fails_no_request(caplog):
    engine, *_ = drafting_engine(repeating(), FIXED, head=ScriptedHead(lambda context: 1 / 0))
    (reply,) = run(engine, REQUESTS[0])
    assert outcome(reply) == expected()[0] and len(caplog.records) == 1


def test_a_rejected_guess_at_a_pages_end_costs_the_draft_model_no_prefill():
    engine, _, helper = drafting_engine(repeating(lead=50), FIXED, lambda context: 7)
    (reply,) = run(engine, Request(0, (PHRASE * 9)[:55], 20, GREEDY))
    assert reply.end.drafts[0] == 0 and max(tokens for tokens, *_ in helper.batches[1:]) == 1


def test_a_draft_model_may_lack_the_last_ids():
    size = max(PHRASE)
    request = Request(0, PROMPT, 60, WARM)
    engine, *_ = drafting_engine(repeating(), FIXED, repeating(size=size), draft_info={"vocab_size": size})
    (reply,) = run(engine, request)
    assert outcome(reply) == outcome(run(drafting_engine(repeating())[0], request)[0])
    assert size in reply.tokens and reply.end.drafts[0] > 0


def test_logits_that_are_not_finite_fail_a_reply_only_if_it_reaches_them():
    def script(context):
        wrong = context[: len(PROMPT)] == list(PROMPT) and context[-1] == 7
        doomed = context[0] == 9 and len(context) == len(PROMPT) + 4
        return torch.full((tiny.VOCAB_SIZE,), torch.nan) if wrong or doomed else repeating(lead=50)(context)

    engine, *_ = drafting_engine(script, FIXED, lambda context: 7 if context[0] != 9 else script(context))
    sound, doomed = run(engine, Request(0, PROMPT, 9, GREEDY), Request(1, (9, *PROMPT[1:]), 9, GREEDY))
    assert sound.text == TOKENIZER.decode(PHRASE[:9]) and sound.end.drafts[1] > 0
    assert isinstance(doomed.end, Failed) and "not finite" in doomed.end.message and len(doomed.tokens) == 4


@pytest.mark.parametrize("culprit", ["verification", "draft model"])
def test_a_fault_of_drafting_fails_no_request(culprit, caplog):
    def cost(tokens):
        if 1 < tokens < len(PROMPT) or culprit == "draft model":
            raise torch.OutOfMemoryError("no room")
        return 1

    costs = {"cost" if culprit == "verification" else "draft_cost": cost}
    engine, *_ = drafting_engine(repeating(), FIXED, repeating(), **costs)
    with caplog.at_level(logging.WARNING):
        (reply,) = run(engine, REQUESTS[0])
    assert outcome(reply) == expected()[0] and len(caplog.records) == 1
