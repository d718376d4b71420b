"""No request holds up the others. Time is counted in steps."""

from collections import defaultdict
from dataclasses import replace

import pytest

from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Transformer
from kodkod.protocol.types import Constraint, Drafting, LoadOptions, ModelInfo, Request
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, Reply, ScriptedSegment, continuation, digest, drain, scripted_engine

INFO = ModelInfo(1024, 2048, tiny.VOCAB_SIZE, "scripted")
LONG = tuple(continuation(digest, [5], 600))


def segment(on_cpu_backend):
    scripted = ScriptedSegment(digest, INFO)
    scripted.on_cpu_backend = on_cpu_backend
    return scripted


def engine_of(segments, draft=None):
    options = LoadOptions(tiny.TOKENIZER, draft=draft and Drafting(tiny.TOKENIZER, 2, dynamic=False))
    small = draft and Transformer(INFO, (draft,))
    return Engine(Transformer(INFO, segments), Tokenizer(tiny.TOKENIZER), options, graphs=False, draft=small)


@pytest.mark.parametrize(
    ("natives", "sizes"), [([True], [65] * 9 + [25]), ([False], [601]), ([True, False], [601])], ids=str
)
def test_beside_a_reply_only_a_cpu_reads_a_prompt_in_small_parts(natives, sizes):
    segments = tuple(map(segment, natives))
    engine, replies = engine_of(segments), defaultdict(Reply)
    engine.submit(Request(0, (7,), 20, GREEDY))
    engine.step()
    engine.submit(Request(1, LONG, 1, GREEDY))
    drain(engine, replies)
    assert [tokens for tokens, _, _ in segments[0].batches[1:]] == sizes + [1] * (19 - len(sizes))
    assert replies[1].tokens == continuation(digest, LONG, 1)


def test_a_draft_model_on_a_cpu_catches_up_in_parts_while_the_reply_goes_on():
    model, draft = segment(True), segment(True)
    engine = engine_of((model,), draft)
    engine.submit(Request(0, LONG, 12, GREEDY))
    reply = drain(engine)[0]
    assert [tokens for tokens, _, _ in model.batches[:4]] == [600, 1, 1, 3]
    assert [tokens for tokens, _, _ in draft.batches[:3]] == [256, 256, 90]
    assert reply.tokens == continuation(digest, LONG, 12)


@pytest.mark.parametrize(
    "late",
    [
        Request(0, LONG[:250], 5, GREEDY),
        Request(0, LONG[:250], 5, GREEDY, logprobs=0, score_prompt=True),
        Request(0, LONG[:250], 5, GREEDY, constraints=(Constraint("regex", "[a-z]{40}"),)),
    ],
    ids=["plain", "scored", "constrained"],
)
def test_a_request_that_needs_the_whole_cache_gets_it_while_small_ones_keep_coming(late):
    engine, _ = scripted_engine(digest, cache_size=256, max_batch_size=4)
    replies, small = defaultdict(Reply), Request(1, (9,), 3, GREEDY)
    engine.submit(replace(late, id=-1, prompt=(9,)))  # compiles any grammar, which takes time and not steps
    drain(engine)
    for step in range(1, 40):
        engine.submit(replace(small, id=step))
        if step == 5:
            engine.submit(late)
            for _, compiled in engine._compiling.values():
                compiled.result()
        for event in engine.step():
            replies[event.id].add(event)
    assert replies[0].end.completion_tokens == 5
    assert all(reply.end.reason == "length" for reply in drain(engine, replies).values())
