"""The engine's behaviour, on models whose output is scripted."""

import json
import math
import random
import shutil
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from kodkod.engine.output.detokenizer import TextStream
from kodkod.protocol.types import MAX_SCORED_ROWS, Failed, Finished, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, Reply, continuation, digest, drain, reciting, run, scripted_engine

TOKENIZER = Tokenizer(tiny.TOKENIZER)
PROMPT = (40, 41, 42)

both_overlaps = pytest.mark.parametrize("overlap", [False, True])


def recite(text, **request):
    engine, _ = scripted_engine(reciting(PROMPT, TOKENIZER.encode(text)))
    return run(engine, Request(0, PROMPT, sampling=GREEDY, **request))[0]


def noisy(context):
    return 2 * torch.randn(tiny.VOCAB_SIZE, generator=torch.Generator().manual_seed(digest(context)))


def test_the_end_token_is_counted_but_not_sent():
    reply = recite("X<|im_start|>Y", logprobs=0)
    assert (reply.text, len(reply.tokens), len(reply.logprobs)) == ("X<|im_start|>Y", 3, 3)
    assert reply.end == Finished(
        0, "stop", completion_tokens=4, cached_tokens=0, cause="stop_token", stop_text="<|im_end|>"
    )


@pytest.mark.parametrize("end", [2, 9, 11])
def test_every_configured_end_token_stops(tmp_path, end):
    shutil.copy(tiny.TOKENIZER / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": TOKENIZER.decode([11])}))
    engine, _ = scripted_engine(reciting(PROMPT, [50, end], then=51), folder=tmp_path)
    [reply] = run(engine, Request(0, PROMPT, 5, GREEDY))
    assert (reply.tokens, reply.end.reason) == ([50], "stop")


def test_ignore_eos_leaves_stop_tokens_in_force():
    assert recite("X", ignore_eos=True, max_tokens=3).text == "X<|im_end|><|im_end|>"
    reply = recite("X<|im_end|>YZ", ignore_eos=True, stop_tokens=tuple(TOKENIZER.encode("Y")))
    assert (reply.text, reply.end.reason) == ("X<|im_end|>", "stop")


@pytest.mark.parametrize(
    ("output", "max_tokens", "text", "reason"),
    [
        ("a red fox ran", None, "a ", "stop"),
        ("a red", None, "a red", "stop"),
        ("a red fox", len(TOKENIZER.encode("a red")), "a red", "length"),
        ("a red fox", len(TOKENIZER.encode("a red fox")), "a ", "stop"),
        ("🦊", 2, "\ufffd", "length"),
    ],
)
def test_held_text_at_the_end(output, max_tokens, text, reason):
    reply = recite(output, max_tokens=max_tokens, stop_strings=("red fox",))
    assert (reply.text, reply.end.reason) == (text, reason)


def test_ids_that_the_tokenizer_lacks_are_never_sampled_or_listed():
    logits = torch.cat([torch.zeros(384), torch.full((128,), 50.0)])
    engine, _ = scripted_engine(lambda context: logits, vocab_size=512)
    sampling = Sampling(temperature=5, logit_bias=((500, 100.0),), repetition_penalty=1.1)
    [reply] = run(engine, Request(0, (1, 500), 30, sampling, ignore_eos=True, logprobs=500, score_prompt=True))
    assert len(reply.tokens) == 30 and max(reply.tokens) < 384
    assert dict(reply.logprobs[0].top) == pytest.approx(dict.fromkeys(range(384), -math.log(384)))
    assert reply.scored[0].logprob == -9999


def test_logprobs_are_those_of_the_raw_distribution():
    engine, _ = scripted_engine(noisy)
    sampling = Sampling(temperature=0.3, top_k=1, logit_bias=((7, 100.0),))
    plain, reply = run(engine, Request(0, (5,), 1), Request(1, PROMPT, 1, sampling, logprobs=5))
    expected = noisy(PROMPT).log_softmax(0)
    [logprob] = reply.logprobs
    assert (logprob.token, logprob.logprob) == (7, pytest.approx(expected[7].item()))
    assert [token for token, _ in logprob.top] == expected.topk(5).indices.tolist()
    assert not plain.logprobs


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request(1, ()), "empty"),
        (Request(1, (5, 384)), "token id 384"),
        (Request(1, (-1, 5)), "token id -1"),
        (Request(1, (5,) * 256), "256 tokens"),
        (Request(1, (5,) * 257, max_tokens=0), "257 tokens"),
        (Request(1, PROMPT, max_tokens=-1), "max_tokens"),
        (Request(1, PROMPT, sampling=Sampling(logit_bias=((9999999, 5.0),))), "logit_bias has token id 9999999"),
        (Request(1, PROMPT, sampling=Sampling(logit_bias=((-3, 5.0),))), "logit_bias has token id -3"),
        (Request(1, PROMPT, sampling=Sampling(logit_bias=((3, math.nan),))), "not a number"),
        (Request(1, PROMPT, sampling=Sampling(temperature=math.nan)), "temperature"),
        (Request(1, PROMPT, sampling=Sampling(repetition_penalty=0)), "repetition_penalty"),
    ],
)
def test_a_bad_request_fails_alone(request_, message):
    good, bad = run(scripted_engine(digest)[0], Request(0, PROMPT, 4, GREEDY), request_)
    assert isinstance(bad.end, Failed) and message in bad.end.message
    assert good.tokens == continuation(digest, PROMPT, 4)


@both_overlaps
@pytest.mark.parametrize(
    ("length", "max_tokens", "completion"), [(255, None, 1), (250, None, 6), (250, 999, 6), (256, 0, 0), (1, 0, 0)]
)
def test_what_fits_runs_to_the_limit(overlap, length, max_tokens, completion):
    engine, segment = scripted_engine(digest, cache_size=256, overlap=overlap)
    [reply] = run(engine, Request(0, (5,) * length, max_tokens, GREEDY))
    assert reply.end == Finished(0, "length", completion, 0, "max_new_tokens")
    assert len(segment.batches) == max(completion, 1)


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_and_after_preemption():
    def request(key, seed):
        sampling = Sampling(top_p=0.95, frequency_penalty=0.5, repetition_penalty=1.2, seed=seed)
        return Request(key, PROMPT, 140, sampling, ignore_eos=True)

    [alone] = run(scripted_engine(noisy, overlap=False)[0], request(0, 7))
    engine, segment = scripted_engine(noisy, cache_size=448, max_batch_size=4)
    replies = run(engine, *(request(key, seed) for key, seed in enumerate([8, -1, -1, 7, None, None])))
    assert any(tokens > 64 for tokens, _, _ in segment.batches), "no one was preempted"
    assert replies[3].tokens == alone.tokens
    assert len({tuple(reply.tokens) for reply in replies}) == 6


@both_overlaps
def test_scoring_bypasses_the_prefix_cache_and_bounds_its_rows(overlap):
    engine, segment = scripted_engine(digest, max_seq_len=1024, overlap=overlap)
    prompt = (5, *continuation(digest, [5], 299))
    run(engine, Request(0, prompt, 1))
    requests = [Request(key, prompt, key, GREEDY, logprobs=1, score_prompt=True) for key in (0, 1)]
    for reply in run(engine, *requests):
        assert [(entry.token, entry.top[0][0]) for entry in reply.scored] == [(token, token) for token in prompt[1:]]
    assert max(rows for _, _, rows in segment.batches) <= MAX_SCORED_ROWS + 1
    assert run(engine, Request(0, (5,), 0, score_prompt=True))[0].scored == ()


def test_scoring_survives_preemption():
    engine, segment = scripted_engine(digest, cache_size=320, chunk_size=2)
    prompt = (5, *continuation(digest, [5], 189))
    _, reply = run(engine, Request(0, (6,), 200, GREEDY), Request(1, prompt, 0, logprobs=1, score_prompt=True))
    assert sum(tokens for tokens, _, _ in segment.batches) > 200 + 190, "no one was preempted"
    assert [entry.top[0][0] for entry in reply.scored] == list(prompt[1:])


def test_a_request_that_fails_while_it_is_scored_leaves_the_others_rows_in_place():
    engine, _ = scripted_engine(lambda context: noisy(context) * (math.nan if context[0] == 9 else 1), chunk_size=8)
    faulty, good = run(engine, Request(0, (9,) * 12, 0, score_prompt=True), Request(1, PROMPT, 0, score_prompt=True))
    assert isinstance(faulty.end, Failed)
    expected = [noisy(PROMPT[:at]).log_softmax(0)[PROMPT[at]].item() for at in (1, 2)]
    assert [entry.logprob for entry in good.scored] == pytest.approx(expected)


def fail_by_raising(context):
    raise RuntimeError("planted")


def fail_by_memory(context):
    raise torch.OutOfMemoryError("planted")


@both_overlaps
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fail_by_raising, "RuntimeError: planted"),
        (fail_by_memory, "out of memory. Close other programs"),
        (lambda context: torch.empty(2**60, dtype=torch.uint8), "out of memory. Close other programs"),
        (lambda context: torch.full((384,), math.nan), "not finite"),
        (lambda context: torch.zeros(384).index_fill(0, torch.tensor(9), math.inf), "not finite"),
    ],
)
def test_a_fault_in_the_model_fails_only_its_request(overlap, fault, message):
    def script(context):
        return fault(context) if context[0] == 11 and len(context) > 4 else digest(context)

    engine, _ = scripted_engine(script, overlap=overlap)
    sampling = Sampling(temperature=0.1, top_k=5, top_p=0.9)
    first, faulty, last = run(engine, *(Request(key, (10 + key,), 20, sampling) for key in range(3)))
    assert isinstance(faulty.end, Failed) and message in faulty.end.message
    assert faulty.tokens == continuation(digest, [11], 4)
    assert (first.tokens, last.tokens) == (continuation(digest, [10], 20), continuation(digest, [12], 20))


def test_a_fault_on_the_host_fails_only_its_request(monkeypatch):
    push, marked = TextStream.push, 200

    def faulty_push(self, token, *rest):
        return fail_by_raising(token) if token == marked else push(self, token, *rest)

    monkeypatch.setattr(TextStream, "push", faulty_push)
    engine, _ = scripted_engine(lambda context: marked if context[0] == 11 and len(context) > 2 else 50)
    replies = run(engine, *(Request(key, (10 + key,), 6, GREEDY) for key in range(3)))
    assert [(type(reply.end), len(reply.tokens)) for reply in replies] == [(Finished, 6), (Failed, 2), (Finished, 6)]


def test_overlap_launches_a_step_before_it_reports_the_one_before():
    engine, segment = scripted_engine(digest, overlap=True)
    engine.submit(Request(0, PROMPT, 5, GREEDY))
    assert [(len(engine.step()), len(segment.batches)) for _ in range(3)] == [(0, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_gives_each_request_its_own_continuation(seed):
    rng = random.Random(seed)
    options = {"cache_size": rng.choice([256, 384]), "chunk_size": rng.choice([17, 200]), "max_batch_size": 5}
    engine, _ = scripted_engine(digest, overlap=seed % 4 > 0, **options)
    stem = rng.choices(range(384), k=200)
    requests, replies, cancelled = [], defaultdict(Reply), {}
    for _ in range(300):
        if rng.random() < 0.08:
            prompt = (*stem[: rng.choice([0, 60, 63, 64, 127, 190])], rng.randrange(2))
            stops = tuple(rng.sample(range(3, 93), rng.choice([0, 5])))
            requests.append(Request(len(requests), prompt, rng.randint(0, 60), GREEDY, stop_tokens=stops))
            engine.submit(requests[-1])
        if rng.random() < 0.03 and requests:
            key = rng.choice(requests[-6:]).id
            engine.cancel(key)
            cancelled[key] = len(replies[key].tokens)
        for event in engine.step():
            assert event.id not in cancelled
            replies[event.id].add(event)
    drain(engine, replies)
    for request in requests:
        expected = continuation(digest, request.prompt, request.max_tokens)
        end = next((at for at, token in enumerate(expected) if token in request.stop_tokens), None)
        assert replies[request.id].tokens == expected[: cancelled.get(request.id, end)]
        assert request.id in cancelled or replies[request.id].end.reason == ("length" if end is None else "stop")


@both_overlaps
def test_a_replys_times_are_those_of_the_steps_that_gave_its_tokens(monkeypatch, overlap):
    """Though all of its text is held back as the start of a stop string, and the host may look a step late."""
    steps = []
    monkeypatch.setattr("kodkod.engine.sampling.readout.time", SimpleNamespace(monotonic=lambda: len(steps)))
    script = reciting(PROMPT, TOKENIZER.encode("123"))
    engine, _ = scripted_engine(lambda context: steps.append(context) or script(context), overlap=overlap)
    (reply,) = run(engine, Request(0, PROMPT, 3, GREEDY, stop_strings=("1234",)))
    assert (reply.text, reply.end.times) == ("123", (1, 3))
