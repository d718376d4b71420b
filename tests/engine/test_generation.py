"""The engine on real, tiny models: against transformers, and against itself under other schedules."""

import json
import random

import pytest
import torch
import transformers

from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_model
from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.protocol.types import PAGE_SIZE, CacheMode, Constraint, LoadOptions, Request, Sampling
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import WIDE, marked

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Count from one to ten.",
    "Explain what a prime number is. " * 12,
    "Hi",
    "Name three animals that live in Chile.",
    "Translate 'good morning' into Spanish.",
    "Write a Python function that adds two numbers.",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.dense(tmp_path_factory.mktemp("model"))


def start(folder, *, graphs=None, overlap=None, devices=("cpu",), **options):
    options = LoadOptions(folder, devices=devices, **options)
    return Engine(load_model(options), Tokenizer(folder), options, graphs=graphs, overlap=overlap)


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(3, tiny.VOCAB_SIZE), k=length))


def eight_requests(max_tokens=12, sampling=GREEDY):
    lengths = [1, 5, 30, 60, 63, 64, 65, 150]
    return [Request(key, random_prompt(length, key), max_tokens + key, sampling) for key, length in enumerate(lengths)]


def tokens_of(engine, requests):
    replies = run(engine, *requests)
    assert all(reply.tokens for reply in replies)
    return [reply.tokens for reply in replies]


def test_the_converters_checkpoint_gives_its_expected_text():
    expected = json.loads((tiny.TOKENIZER / "expected.json").read_text())
    request = Request(0, tuple(expected["prompt_ids"]), 16, GREEDY, logprobs=0)
    [reply] = run(start(tiny.TOKENIZER, kernels="reference"), request)
    assert (reply.tokens, reply.text) == (expected["greedy_ids"], expected["greedy_text"])
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected["logprobs"], abs=0.02)


def test_prompt_and_completion_logprobs_match_transformers(folder):
    prompt = random_prompt(300)
    [reply] = run(start(folder, chunk_size=100), Request(0, prompt, 5, GREEDY, logprobs=1, score_prompt=True))
    ids = torch.tensor([[*prompt, *reply.tokens]])
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, :-1].log_softmax(-1)
    entries = [*reply.scored, *reply.logprobs]
    assert [entry.token for entry in entries] == ids[0, 1:].tolist()
    own = expected.gather(1, ids[0, 1:, None])[:, 0]
    assert [entry.logprob for entry in entries] == pytest.approx(own.tolist(), abs=0.02)
    assert [entry.top[0][1] for entry in entries] == pytest.approx(expected.amax(1).tolist(), abs=0.02)
    assert reply.tokens == expected[-5:].argmax(1).tolist()


@pytest.mark.parametrize("cache_mode", ["FP16", "Q4"])
def test_eight_requests_together_equal_each_alone(folder, cache_mode):
    mode, requests = CacheMode.parse(cache_mode), eight_requests()
    single = start(folder, cache_mode=mode)
    alone = [tokens_of(single, [request])[0] for request in requests]
    assert tokens_of(start(folder, cache_mode=mode, cache_size=2048), requests) == alone
    cramped = start(folder, cache_mode=mode, max_seq_len=256, cache_size=256, chunk_size=40, overlap=True)
    assert tokens_of(cramped, requests) == alone


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_k=20, presence_penalty=1.0, seed=3)])
def test_overlap_graphs_and_a_split_change_no_token(folder, sampling):
    requests = eight_requests(6, sampling)
    options = {"cache_size": 1024, "max_batch_size": 6}
    expected = tokens_of(start(folder, overlap=False, **options), requests)
    assert tokens_of(start(folder, overlap=True, **options), requests) == expected
    split = LoadOptions(folder, devices=("cpu", "cpu"), **options)
    model = load_model(split)
    assert len(model.segments) == 2
    for graphs in (False, True):
        assert tokens_of(Engine(model, Tokenizer(folder), split, graphs=graphs, overlap=True), requests) == expected


@pytest.mark.parametrize(("length", "cached"), [(63, 0), (64, 0), (65, 64), (128, 64), (129, 128)])
def test_a_warm_prompt_equals_a_cold_one(folder, length, cached):
    engine = start(folder, max_seq_len=4 * PAGE_SIZE, cache_size=4 * PAGE_SIZE)
    request = Request(0, random_prompt(length), 4, GREEDY)
    [cold], [warm] = run(engine, request), run(engine, request)
    run(engine, Request(0, random_prompt(250, seed=1), 1))
    [evicted] = run(engine, request)
    assert cold.tokens == warm.tokens == evicted.tokens
    assert [reply.end.cached_tokens for reply in (cold, warm, evicted)] == [0, cached, 0]


def test_the_next_turn_reuses_the_reply_too(folder):
    engine, prompt = start(folder), random_prompt(60)
    [first] = run(engine, Request(0, prompt, 10, GREEDY))
    [second] = run(engine, Request(1, (*prompt, *first.tokens[:6]), 4, GREEDY))
    assert (second.tokens, second.end.cached_tokens) == (first.tokens[6:], PAGE_SIZE)


def test_nothing_is_reused_across_models(folder, tmp_path):
    request = Request(0, random_prompt(100), 4, GREEDY)
    [first], [second] = run(start(folder), request), run(start(tiny.dense(tmp_path, seed=1)), request)
    assert second.end.cached_tokens == 0 and second.tokens != first.tokens


@marked(WIDE)
@pytest.mark.parametrize(
    "devices",
    [
        ("cuda:0",),
        ("cuda:0", "cuda:0"),
        pytest.param(("cuda:0", "cuda:1"), marks=pytest.mark.gpu(cards="3090,3090")),
        ("cuda:0", "cpu"),
    ],
)
def test_cuda_graphs_and_overlap_equal_eager_steps(folder, devices, caplog):
    requests, options = eight_requests(), {"devices": devices, "cache_size": 1024}
    expected = tokens_of(start(folder, graphs=False, overlap=False, **options), requests)
    assert tokens_of(start(folder, overlap=True, **options), requests) == expected
    assert "could not be captured" not in caplog.text


@marked(WIDE)
def test_a_step_on_a_gpu_has_no_implicit_sync(folder):
    engine = start(folder, devices=("cuda:0",))
    run(engine, *eight_requests())
    torch.cuda.set_sync_debug_mode("error")
    try:
        replies = run(engine, *eight_requests(sampling=Sampling(top_k=20, top_p=0.9, presence_penalty=1.0, seed=0)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(reply.end.reason for reply in replies)


@pytest.fixture(scope="module")
def smollm():
    folder = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokenizer = Tokenizer(folder)
    prompts = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in QUESTIONS]
    return folder, [Request(key, tuple(tokenizer.encode(prompt)), 24, GREEDY) for key, prompt in enumerate(prompts)]


@pytest.mark.slow
@pytest.mark.parametrize("cache_mode", ["FP16", "Q4"])
def test_a_real_model_answers_eight_requests_together_as_it_does_each_alone(smollm, cache_mode):
    folder, requests = smollm
    options = LoadOptions(folder, max_seq_len=2048, cache_mode=CacheMode.parse(cache_mode), devices=("cpu",))
    model, tokenizer = load_model(options), Tokenizer(folder)
    alone = [run(Engine(model, tokenizer, options), request)[0].text for request in requests]
    assert "Paris" in alone[0]
    assert [reply.text for reply in run(Engine(model, tokenizer, options, overlap=True), *requests)] == alone


@pytest.mark.slow
def test_a_real_model_gives_transformers_greedy_tokens(smollm):
    folder, requests = smollm
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for request, reply in zip(requests[:4], run(start(folder, max_seq_len=2048), *requests[:4]), strict=True):
        ids = reference.generate(torch.tensor([request.prompt]), max_new_tokens=24, do_sample=False)
        expected = ids[0, len(request.prompt) :].tolist()
        assert reply.tokens == [token for token in expected if token != reference.config.eos_token_id]


@pytest.mark.slow
def test_a_real_model_keeps_to_a_schema_and_avoids_banned_strings(smollm):
    jsonschema = pytest.importorskip("jsonschema")
    folder, requests = smollm
    short = {"type": "string", "maxLength": 20}
    schema = {"properties": {"city": short, "country": short}, "required": ["city", "country"]}
    schema |= {"type": "object", "additionalProperties": False}
    constraints, prompt = (Constraint("json_schema", json.dumps(schema)),), requests[0].prompt
    samples = [Request(key, prompt, 99, Sampling(seed=key), constraints=constraints) for key in range(20)]
    banning = Request(20, prompt, 16, GREEDY, banned_strings=("PARIS",))
    *replies, banned = run(start(folder, max_seq_len=256, cache_size=4096), *samples, banning)
    for reply in replies:
        assert reply.end.reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    assert banned.text and "paris" not in banned.text.lower()
