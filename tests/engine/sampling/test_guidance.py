"""Classifier-free guidance, and with it LongRoPE's two kinds of step, under everything that the scheduler does."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kodkod.engine.core import Engine
from kodkod.engine.devices.placement import Context, Demand
from kodkod.engine.layers.model import Transformer
from kodkod.protocol.types import PAGE_SIZE, Drafting, Failed, LoadOptions, ModelInfo, Request
from tests import families, tiny
from tests.cases import slow_but
from tests.engine.draft.scripts import TOKENIZER, repeating
from tests.engine.forward import load
from tests.engine.scripted import GREEDY, Reply, ScriptedSegment, drain, run, scripted_engine
from tests.engine.test_syncs import NoBlockingCopies, start, waits  # noqa: F401

SCRIPT = repeating(lead=2.0)
TOKENS = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=300)


def guided(key, prompt, negative, count, scale=2.5, **settings):
    settings |= {"guidance_scale": scale, "negative_prompt": tuple(negative), "ignore_eos": True}
    return Request(key, tuple(prompt), count, GREEDY, **settings)


def expected(request, count=None, banned=()):
    """By the paper's formula. No token is chosen that is in `banned`."""
    reply = []
    for _ in range(count or request.max_tokens):
        own, other = (SCRIPT([*prompt, *reply]).log_softmax(0) for prompt in (request.prompt, request.negative))
        scores = other + request.guidance_scale * (own - other)
        scores[list(banned)] = -torch.inf
        reply.append(int(scores.argmax()))
    return reply


@pytest.mark.parametrize("name", slow_but(["llama", "gemma3", "qwen3.5"], "llama"))
def test_guided_replies_match_transformers(tmp_path, name):
    folder = families.build(tmp_path, name)
    options = LoadOptions(folder, max_seq_len=1024, chunk_size=48, max_batch_size=4)
    model = load(folder, max_seq_len=1024, chunk_size=48, max_batch_size=4)
    requests = [guided(0, TOKENS[:60], TOKENS[100:170], 8), guided(1, TOKENS[:5], (), 8, 5)]
    replies = run(Engine(model, TOKENIZER, options, graphs=True, overlap=True), *requests)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for request, reply in zip(requests, replies, strict=True):
        negative = {"negative_prompt_ids": torch.tensor([request.negative_prompt])} if request.negative_prompt else {}
        settings = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
        prompt = torch.tensor([request.prompt])
        wanted = reference.generate(prompt, guidance_scale=request.guidance_scale, **negative, **settings)[0, -8:]
        assert reply.tokens == wanted.tolist() != reference.generate(prompt, **settings)[0, -8:].tolist()


class TwoTables(ScriptedSegment):
    """Marks each cached position with the frequencies in use, and lets no row see a position with the others."""

    def __init__(self, info, faults):
        super().__init__(SCRIPT, info)
        self.tables, self._short, self._length, self._faults = self, False, info.short_length, faults
        self._marks = torch.zeros_like(self._cache, dtype=torch.bool)
        self.broken = []

    def select(self, *, short):
        self._short = short

    def __call__(self, hidden, batch):
        step = batch.paged
        if len(step.lengths) > 2 and self._faults.random() < 0.03:
            raise RuntimeError("out of luck")
        self._marks.view(-1)[step.slots] = self._short
        for table, length in zip(step.tables, step.lengths.tolist(), strict=True):
            if (self._marks[table].flatten()[:length] != self._short).any():
                self.broken.append("pages mix")
        if any((at < self._length) != self._short for at in step.positions[batch.logit_rows].tolist()):
            self.broken.append("wrong table")
        return super().__call__(hidden, batch)


@pytest.mark.parametrize("seed", slow_but(range(400), *range(6)))
def test_mixed_traffic_gives_each_request_its_own_tokens(seed):
    rng = random.Random(seed)
    batch_slots, chunk, pages = rng.choice([2, 3, 8]), rng.choice([20, 200]), rng.choice([7, 16])
    demand = Demand(window=40 * (seed % 4 == 3), recurrent=seed % 4 == 2, batch_slots=batch_slots, chunk_size=chunk)
    pages += 30 * bool(demand.window)
    pools = demand.pools(Context(256, pages * PAGE_SIZE))
    info = ModelInfo(256, pages * PAGE_SIZE, tiny.VOCAB_SIZE, "", pools, short_length=70 * (seed % 3 > 0))
    draft = Drafting(dynamic=False, match_min=1) if seed % 5 in (1, 2) else None
    options = LoadOptions(tiny.TOKENIZER, chunk_size=chunk, max_batch_size=batch_slots, draft=draft)
    segment = TwoTables(info, rng)
    engine, replies, requests = (
        Engine(Transformer(info, (segment,)), TOKENIZER, options, overlap=seed % 2 == 0 or seed % 7 > 3),
        defaultdict(Reply),
        [],
    )
    banned = [token for token in range(tiny.VOCAB_SIZE) if b"o" in TOKENIZER.token_bytes(token).lower()]
    for key in range(8):
        prompt, negative = TOKENS[: rng.choice([1, 62, 69, 128])], TOKENS[rng.choice([0, 9]) : rng.choice([0, 64, 75])]
        settings = {"banned_strings": ("o",) * (key % 3 == 0), "cache_salt": bytes(key % 2)}
        requests.append(
            guided(key, prompt, negative, rng.choice([1, 12, 20]), rng.choice([1, 0, 2.5, 2.5]), **settings)
        )
        engine.submit(requests[-1])
        for event in (event for _ in range(rng.choice([0, 2, 9])) for event in engine.step()):
            replies[event.id].add(event)
    engine.cancel(requests.pop(rng.randrange(8)).id)
    drain(engine, replies)
    assert not segment.broken
    for request in requests:
        assert replies[request.id].tokens == expected(request, banned=banned if request.banned_strings else ())


def test_a_guided_reply_takes_a_step_a_token_and_reports_the_models_own_logprobs():
    engine, segment = scripted_engine(SCRIPT)
    (reply,) = run(engine, request := guided(0, TOKENS[:9], TOKENS[20:25], 12, logprobs=0))
    assert reply.tokens == expected(request) and segment.batches == [(14, 2, 2), *[(2, 2, 2)] * 11]
    assert reply.logprobs[0].logprob == pytest.approx(float(SCRIPT(TOKENS[:9]).log_softmax(0)[reply.tokens[0]]))


def test_a_guided_reply_ends_where_the_cache_is_full():
    engine, _ = scripted_engine(SCRIPT, cache_size=256)
    fitting = guided(0, TOKENS[:120], TOKENS[200:], None)
    reply, refused = run(engine, fitting, replace(fitting, id=1, prompt=tuple(TOKENS[:130])))
    assert (reply.tokens, reply.end.reason) == (expected(fitting, 8), "length")
    assert isinstance(refused.end, Failed) and "cache_size" in refused.end.message


def test_guidance_is_refused_in_a_batch_of_one():
    (reply,) = run(scripted_engine(SCRIPT, max_batch_size=1)[0], guided(0, TOKENS[:9], (), 3))
    assert "max_batch_size" in reply.end.message


def test_a_fault_in_the_negative_prompt_fails_only_its_request():
    def script(context):
        if context[0] == 5:
            raise RuntimeError("bad token")
        return SCRIPT(context) * (torch.nan if context[0] == 6 else 1)

    requests = [guided(key, TOKENS[:9], [first, 7], 4) for key, first in enumerate((5, 6, 7))]
    raised, spoilt, sound = run(scripted_engine(script)[0], *requests)
    assert "bad token" in raised.end.message and "not finite" in spoilt.end.message
    assert sound.tokens == expected(requests[2])


def test_guidance_waits_for_the_device_once_a_step(waits):  # noqa: F811
    engine = start("meta")
    with NoBlockingCopies():
        (reply,) = run(engine, guided(0, TOKENS[:5], TOKENS[5:9], 6))
    assert len(reply.tokens) == len(waits) == 6
