"""Random mixes of every sampler and rule, on real layers: the default settings against no drafts and no second tier."""

import json
import random
from collections import defaultdict
from dataclasses import replace

import pytest

from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.protocol.types import CacheMode, Constraint, Reasoning, Request, Sampling
from kodkod.settings.schema import Settings
from tests import families, tiny
from tests.engine.draft.mtp import heads
from tests.engine.draft.scripts import TOKENIZER, Clock, outcome, totals
from tests.engine.scripted import Reply, drain, run

wide, slow = pytest.mark.wide, pytest.mark.slow

LENGTH = 320
WORDS = "fgh", "fg", "hhf", "<think>", "</think>", '"}', " "
FEW = tuple(token for letter in "fgh" for token in TOKENIZER.encode(letter))
LEANING = dict.fromkeys((token for word in WORDS for token in TOKENIZER.encode(word)), 7.0) | dict.fromkeys(FEW, 14.0)
THOUGHT = Reasoning("<think>", "</think>", open=True)
CALLS = json.dumps({"type": "array", "items": {"properties": {"fgh": {"enum": ["fg", "hh"]}}, "type": "object"}})

SAMPLERS = [
    {"temperature": 0.0},
    {"temperature": 0.0},
    {"temperature": 2.0, "temperature_last": True},
    {"top_k": 3, "top_p": 0.9, "min_p": 0.02},
    {"typical": 0.9, "tfs": 0.95},
    {"top_a": 0.1, "top_n_sigma": 2.0},
    {"min_temp": 0.5, "max_temp": 1.5, "smoothing_factor": 0.3, "skew": 0.2},
    {"xtc_probability": 0.4, "xtc_threshold": 0.05},
    {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    {"frequency_penalty": 0.3, "penalty_range": 9, "penalty_decay": 5},
    {"dry_multiplier": 0.5, "dry_allowed_length": 3, "dry_sequence_breakers": ("hg",)},
    {"dry_multiplier": 0.5, "dry_range": 12},
    {"mirostat": True, "mirostat_tau": 2.0},
    {"adaptive_target": 0.6},
    {"banned_tokens": FEW[:1]},
]
RULES = [
    {"constraints": (Constraint("regex", "(f[gh]{1,4}){3,12}"),)},
    {"constraints": (Constraint("json_schema", CALLS),)},
    {"constraints": (Constraint("gbnf", 'root ::= ("fgh" | "fg" | "hhf")+'),)},
    {"reasoning": replace(THOUGHT, budget=11, budget_message="fgfg")},
    {"reasoning": replace(THOUGHT, open=False, budget=6)},
    {"banned_strings": ("ffg", "hgh", "gggg")},
    {"stop_strings": ("ghfg", "hhhhh", "ffgg")},
    {"stop_tokens": FEW[2:], "min_tokens": 13},
    {"min_tokens": 20},
    {"token_healing": True},
    {"loop_window": 16},
    {"score_prompt": True},
    {"guidance_scale": 1.5},
    {"max_tokens": 21},
]


def requests_for(rng, lawful):
    """They share prefixes, and some are copies under another seed, as `n` makes, or under another key."""
    text = heads.lawful_prompt(LENGTH) if lawful else tuple(rng.choices(FEW, k=7)) * LENGTH
    requests = []
    for key in range(12):
        fields = {name: value for each in rng.sample(SAMPLERS, rng.randrange(4)) for name, value in each.items()}
        if fields.get("mirostat"):
            fields.pop("adaptive_target", None)
        leaning = () if lawful and key % 2 else tuple(LEANING.items())
        sampling = Sampling(**{"temperature": 0.6} | fields, seed=rng.randrange(99), logit_bias=leaning)
        prompt = text[: rng.choice([20, 58, 64, 121, 190, LENGTH - 30])]
        count = None if len(prompt) > 200 else rng.randrange(30, 90)
        request = Request(key, prompt, count, sampling, logprobs=rng.choice([None, 0, 2]))
        for rule in rng.sample(RULES, rng.randrange(4)):
            request = replace(request, **rule)
        if requests and rng.random() < 0.25:
            request = replace(requests[-1], id=key, sampling=replace(requests[-1].sampling, seed=key))
        requests.append(replace(request, cache_salt=rng.choice([b"", b"", b"other"])))
    return requests


def engine_for(folder, rng, **settings):
    """Its steps take random times. Now and then one with a draft fails, before or after it has changed the cache."""
    sizes = {"max_seq_len": LENGTH, "cache_size": 448, "max_batch_size": 4, "chunk_size": rng.choice([48, None])}
    options, clock = Settings(devices=("cpu",), **sizes, **settings).load_options(folder), Clock()
    engine = Engine(load_model(options), TOKENIZER, options, overlap=rng.random() < 0.5, clock=clock)
    forward = engine._runner.forward

    def unreliable(plan):
        clock.now += rng.uniform(1, 1.2)
        if plan.decode_rows == plan.decodes or rng.random() > 0.03:
            return forward(plan)
        if rng.random() < 0.5:
            forward(plan)
        raise RuntimeError("planted")

    engine._runner.forward = unreliable
    return engine


def served(engine, requests, rng):
    """The replies to requests that come at random times, among copies that are cancelled."""
    replies, queue = defaultdict(Reply), list(requests)
    while queue or engine.busy:
        if queue and rng.random() < (0.1 if engine.busy else 1):
            engine.submit(request := queue.pop(0))
            if rng.random() < 0.3:
                engine.submit(replace(request, id=100 + request.id))
        if rng.random() < 0.3:
            engine.cancel(100 + rng.randrange(len(requests)))
        for event in engine.step():
            replies[event.id].add(event)
    drain(engine, replies)
    return [replies[request.id] for request in requests]


MODELS = {
    "attention": tiny.exl2,
    "window": lambda folder: families.build(folder, "gemma3"),
    "recurrent": lambda folder: families.build(folder, "qwen3.5"),
    "experts": lambda folder: families.quantized(folder, "qwen3.5-moe", "exl3"),
    "head": heads.right_head,
}


@pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param(kind, n, marks=slow if n or kind == "experts" else wide) for kind in MODELS for n in range(6)],
)
def test_the_defaults_change_no_bit_of_a_reply(tmp_path, kind, seed, monkeypatch):
    monkeypatch.setattr("kodkod.engine.draft.drafter._REST", 2)
    folder, rng, mode = MODELS[kind](tmp_path), random.Random(f"{kind}{seed}"), CacheMode(4, 4) if seed % 2 else None
    requests = requests_for(rng, kind == "head")
    plain = engine_for(folder, rng, cache_mode=mode, draft_mode="disabled", sysmem_kv_cache=0)
    engine = engine_for(folder, rng, cache_mode=mode, sysmem_kv_cache=8)
    replies = served(engine, requests, rng)
    for request, reply in zip(requests, replies, strict=True):
        assert outcome(reply) == outcome(run(plain, request)[0]), request
    assert min(totals(replies)) > 10
