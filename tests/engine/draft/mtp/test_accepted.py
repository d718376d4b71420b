"""On a model whose head is right, every guess is accepted, whatever has happened to the cache.

Each entry of the head's cache decides one later guess, so a single wrong state shows as a rejection.
"""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from kodkod.engine.core import Engine
from kodkod.engine.draft.mtp import head
from kodkod.engine.draft.mtp.chain import Chain
from kodkod.engine.draft.mtp.own_tokens import LaneVocabularies
from kodkod.engine.loading.loader import load_model
from kodkod.protocol.types import CacheMode, Drafting, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.draft.mtp.heads import LAG, continued, lawful_prompt, right_head
from tests.engine.scripted import run

GREEDY = Sampling(temperature=0.0)
HEAD_ALONE = Drafting(tokens=4, dynamic=False, match_min=1000, head="required")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return right_head(tmp_path_factory.mktemp("right"))


def engine_for(folder, *, graphs=None, overlap=None, **options):
    defaults = {"devices": ("cpu",), "draft": HEAD_ALONE, "max_seq_len": 512, "chunk_size": 48, "max_batch_size": 3}
    loading = LoadOptions(folder, **defaults | options)
    return Engine(load_model(loading), Tokenizer(folder), loading, graphs=graphs, overlap=overlap)


def request(prompt, count=LAG + 20, id=0, **fields):
    return Request(id, tuple(prompt), count, **{"sampling": GREEDY, "ignore_eos": True} | fields)


def assert_all_accepted(engine, *requests, share=0.75):
    """`share` is of a reply's tokens, of which drafts of 4 can give four in five."""
    replies = run(engine, *requests)
    for each, reply in zip(requests, replies, strict=True):
        assert reply.tokens == continued(each.prompt, each.max_tokens)
        accepted, rejected = reply.end.drafts
        assert rejected == 0 and accepted >= share * each.max_tokens
    return replies


def unlawful(prompt, tokens):
    """The places of the tokens that the law does not give."""
    return [at for at, token in enumerate(tokens) if continued((*prompt, *tokens[:at]), 1) != [token]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"kernels": "reference", "graphs": True, "overlap": True}, marks=pytest.mark.wide),
        pytest.param({"cache_mode": CacheMode(8, 8)}, marks=pytest.mark.wide),
        pytest.param({"devices": ("cpu", "cpu"), "overlap": True}, marks=pytest.mark.wide),
    ],
    ids=["cpu kernels", "graphs", "quantized cache", "split"],
)
def test_after_a_prompt_in_chunks_beside_others(folder, settings):
    requests = [request(lawful_prompt(length, length), id=length) for length in (150, 128, 97)]
    assert_all_accepted(engine_for(folder, **settings), *requests, share=0.7)


def test_after_a_prefix_hit_in_a_slot_that_another_has_used(folder):
    engine, shared = engine_for(folder), lawful_prompt(140)
    run(engine, request(shared, 5))
    run(engine, request(lawful_prompt(100, seed=1), 5))
    (reply,) = assert_all_accepted(engine, request(shared + lawful_prompt(150, seed=2)[140:]))
    assert reply.end.cached_tokens == 128


def test_after_a_hit_on_pages_that_drafts_filled(folder):
    engine, prompt = engine_for(folder), lawful_prompt(101)
    (first,) = assert_all_accepted(engine, request(prompt, 110))
    (second,) = assert_all_accepted(engine, request((*prompt, *first.tokens)))
    assert second.end.cached_tokens == 192


def assert_right_after_the_second_tier(folder, **settings):
    engine = engine_for(folder, max_seq_len=256, cache_size=256, max_batch_size=1, sysmem_kv_cache=64, **settings)
    prompt = lawful_prompt(131)
    run(engine, request(prompt, 1))
    run(engine, request(lawful_prompt(250, seed=1), 1))  # which takes every page
    (reply,) = assert_all_accepted(engine, request(prompt, LAG + 5))
    assert reply.end.cached_tokens == reply.end.restored_tokens == 128
    return engine


def test_after_a_return_from_the_second_tier(folder):
    assert_right_after_the_second_tier(folder)


def test_after_a_preemption(folder):
    engine = engine_for(folder, max_seq_len=256, cache_size=384)
    requests = [request(lawful_prompt(100, seed), 150, id=seed) for seed in range(2)]
    assert_all_accepted(engine, *requests, share=0.6)
    assert engine.stats().preemptions


def test_after_a_rewind(folder, monkeypatch):
    """A banned string is taken back, and another token replaces its first. The law goes on from there."""
    monkeypatch.setattr(head, "_MOST_MISSED", -1)  # to tokens that the context has not shown
    tokenizer, prompt = Tokenizer(folder), lawful_prompt(120)
    texts = [tokenizer.token_bytes(token) for token in continued(prompt, 40)]
    runs = (b"".join(texts[at : at + 3]) for at in range(10, 37))
    banned = next(text.decode() for text in runs if text.isascii() and text.decode().isprintable())
    (reply,) = run(engine_for(folder), request(prompt, LAG + 60, banned_strings=(banned,)))
    (replaced,) = unlawful(prompt, reply.tokens)
    accepted, rejected = reply.end.drafts
    assert replaced < 40 and rejected <= 4 and accepted >= 0.75 * len(reply.tokens)


def test_up_to_the_end_of_the_context(folder):
    assert_all_accepted(engine_for(folder, max_seq_len=128), request(lawful_prompt(100), 28), share=0.7)


def test_at_a_temperature_since_guesses_share_the_samplers_noise(folder):
    asked = request(lawful_prompt(100), sampling=Sampling(temperature=1.6, seed=5))
    (plain,), (drafted,) = (run(engine_for(folder, draft=draft), asked) for draft in (None, HEAD_ALONE))
    assert drafted.tokens == plain.tokens and len(unlawful(asked.prompt, plain.tokens)) > 0.25 * len(plain.tokens)
    accepted, rejected = drafted.end.drafts
    assert accepted > 0.85 * (accepted + rejected)


def test_the_draft_vocabulary_serves_once_the_context_has_shown_its_rare_tokens(folder, monkeypatch):
    """It holds the rare tokens of that context, and none of an earlier request's."""
    wholes, offered, run_chain, give = [], [], Chain.run, LaneVocabularies.give

    def watched_run(self, *arguments, whole):
        wholes.append(whole)
        return run_chain(self, *arguments, whole=whole)

    def watched_give(self, lane, own):
        give(self, lane, own)
        usable = self.logits(torch.zeros(1, 128))[lane].isfinite()
        offered.append({token for token in self.ids[lane][usable].tolist() if token >= 128})

    monkeypatch.setattr(Chain, "run", watched_run)
    monkeypatch.setattr(LaneVocabularies, "give", watched_give)
    engine, long = engine_for(folder), lawful_prompt(400)
    assert_all_accepted(engine, request(long, 40))
    assert not any(wholes) and offered[-1] == {token for token in long if token >= 128}
    likely = [token % 128 for token in lawful_prompt(99)]
    run(engine, request([*likely, 300], 6, cache_salt=b"another key"))
    assert offered[-1] and 300 in offered[-1] and len(offered[-1]) <= 7
    assert_all_accepted(engine, request(lawful_prompt(80), 10), share=0.6)
    assert wholes[-1]


@pytest.mark.wide
def test_by_default_with_lengths_that_follow_the_clock(folder):
    prompt = lawful_prompt(100)
    (reply,) = run(engine_for(folder, draft=Drafting(head="auto")), request(prompt, 200))
    assert reply.tokens == continued(prompt, 200) and sum(reply.end.drafts) > 0


@pytest.mark.wide
def test_for_more_sequences_than_lanes(folder):
    draft = dataclasses.replace(HEAD_ALONE, tokens=1)
    engine = engine_for(folder, draft=draft, max_batch_size=18, cache_size=4096, chunk_size=2048)
    requests = [request(lawful_prompt(75, seed), 60 if seed > 15 else 30, id=seed) for seed in range(18)]
    assert_all_accepted(engine, *requests, share=0.2)


@pytest.mark.wide
@pytest.mark.parametrize("fault", ["halves of fc", "final norm", "head's norm", "attention"])
def test_the_model_tells_a_wrong_wiring(folder, tmp_path, fault):
    wrong, tensors = right_head(tmp_path), load_file(folder / "model.safetensors")
    final = 1 + tensors["model.language_model.norm.weight"]
    name, change = {
        "halves of fc": ("mtp.fc", lambda x: x.roll(128, 1)),
        "final norm": ("mtp.pre_fc_norm_hidden", lambda x: (1 + x) * final - 1),  # as if the state came before it
        "head's norm": ("mtp.norm", lambda x: final - 1),
        "attention": ("mtp.layers.0.self_attn.v_proj", torch.zeros_like),
    }[fault]
    tiny.edit_tensors(wrong, {f"{name}.weight": change(tensors[f"{name}.weight"])})
    (reply,) = run(engine_for(wrong), asked := request(lawful_prompt(100), 24))
    assert reply.tokens == continued(asked.prompt, asked.max_tokens)
    accepted, rejected = reply.end.drafts
    assert accepted < 0.2 * (accepted + rejected)
