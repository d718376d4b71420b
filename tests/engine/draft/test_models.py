"""Real layers: verification in replayed steps, every kind of cache as model and as draft, and planning both."""

import json
import logging
from contextlib import contextmanager
from dataclasses import replace

import pytest

import kodkod
from kodkod.checkpoint.folder import check_draft
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.draft.loading import DraftLoader
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.runner.runner import Runner
from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, CacheMode, Drafting, LoadOptions, Request, Sampling
from kodkod.system.units import GB, MB
from tests import tiny
from tests.engine.draft.scripts import TOKENIZER, totals
from tests.engine.lora.adapters import random_adapter
from tests.engine.scripted import GREEDY, run
from tests.kernels.device import WIDE, marked

slow = pytest.mark.slow

# Few tokens are allowed, so that random models repeat themselves and one another.
FEW = tuple(range(40, 43))
REQUESTS = (
    Request(0, tuple(range(30, 85)), 30, replace(GREEDY, allowed_tokens=FEW), logprobs=0),
    Request(1, FEW * 40, 24, Sampling(3.0, seed=1, allowed_tokens=FEW), logprobs=0),
    Request(2, FEW * 20, 20, Sampling(3.0, seed=2, allowed_tokens=FEW), logprobs=0, banned_strings=("ff", "gh")),
)


def options_for(folder, draft=None, **settings):
    sizes = {"max_seq_len": 256, "cache_size": 512, "chunk_size": 48, "max_batch_size": 2}
    return LoadOptions(folder, draft=draft, **{"devices": ("cpu",), "kernels": "reference"} | sizes | settings)


@contextmanager
def loaded(options):
    loader = DraftLoader()
    base = load_any(Checkpoint(options.folder), options, fit=loader.fit)
    try:
        yield base, loader.model
    finally:
        base.model.rank_group.close()


def check_same(engine, plain, requests=REQUESTS):
    wanted, replies = run(plain, *requests), run(engine, *requests)
    for reply, other in zip(replies, wanted, strict=True):
        assert (reply.tokens, reply.end.reason) == (other.tokens, other.end.reason)
        assert [each.logprob for each in reply.logprobs] == pytest.approx([e.logprob for e in other.logprobs], abs=0.02)
    assert min(totals(replies)) > 0


def compare(options, requests=REQUESTS, **how):
    with loaded(replace(options, draft=None, tensor_parallel=False, devices=("cpu",))) as (base, _):
        plain = Engine(base.ready(), TOKENIZER, base.options)
    with loaded(options) as (base, draft):
        check_same(Engine(base.ready(), TOKENIZER, base.options, draft=draft, **how), plain, requests)


def fixed(folder=None, **settings):
    return Drafting(folder, 3, dynamic=False, **settings)


def test_drafts_are_made_and_verified_in_graphs(tmp_path, monkeypatch):
    replayed, original = [], Runner.run

    def watched(self, shape, in_graph, staged):
        if self._buckets and not shape.prefills:
            replayed.append((shape.decodes, in_graph))
        return original(self, shape, in_graph, staged)

    monkeypatch.setattr(Runner, "run", watched)
    small = tiny.dense(tmp_path / "small", seed=1, num_hidden_layers=1, vocab_size=400)
    model = tiny.dense(tmp_path / "model", num_hidden_layers=1)
    requests = [replace(request, max_tokens=12) for request in REQUESTS[:2]]
    compare(options_for(model, fixed(small)), requests, graphs=True, overlap=True)
    assert max(replayed) == (8, True) and all(in_graph for _, in_graph in replayed)


@slow
@pytest.mark.parametrize("mode", ["FP16", "Q4"])
def test_the_cpu_kernels_give_the_same_logprobs_to_the_bit(tmp_path, mode):
    mode, model = CacheMode.parse(mode), tiny.exl2(tmp_path / "model")
    draft = fixed(tiny.exl3(tmp_path / "small"), cache_mode=mode)
    with loaded(options_for(model, draft, kernels="auto", cache_mode=mode)) as (base, small):
        wanted = run(Engine(base.model, TOKENIZER, replace(base.options, draft=None)), *REQUESTS)
        replies = run(Engine(base.model, TOKENIZER, base.options, draft=small), *REQUESTS)
    assert [reply.outputs for reply in replies] == [reply.outputs for reply in wanted] and min(totals(replies)) > 0


@slow
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("family", "helper"),
    [("qwen3.5", None), ("qwen3.5", "gemma3"), ("gemma3", "qwen3.5"), ("qwen3.5-moe", "qwen3.5"), ("gemma2", None)],
)
def test_window_and_recurrent_models_verify_and_draft(tmp_path, family, helper, graphs):
    from tests import families

    sizes = {"max_seq_len": 1024, "cache_size": 2048, "max_batch_size": 2}
    draft = fixed(helper and families.build(tmp_path / "small", helper, max_position_embeddings=1024))
    options = options_for(families.build(tmp_path / "model", family, max_position_embeddings=1024), draft, **sizes)
    long = replace(REQUESTS[1], id=3, prompt=FEW * 125)
    compare(options, (*REQUESTS, long), graphs=graphs, overlap=graphs)
    with loaded(options) as (base, _):
        assert base.model.info.pools.states or base.model.info.pools.window


@slow
def test_a_recurrent_draft_model_takes_guesses_back_without_a_prefill(tmp_path, monkeypatch):
    from tests import families

    prefills, original = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: prefills.extend(args[1].prefills) or original(*args))
    draft = fixed(families.build(tmp_path / "small", "qwen3.5"))
    with loaded(options_for(tiny.dense(tmp_path / "model"), draft, chunk_size=64)) as (base, small):
        (reply,) = run(Engine(base.model, TOKENIZER, base.options, draft=small), replace(REQUESTS[0], max_tokens=90))
    assert min(reply.end.drafts) > 5 and [prefill.count for prefill in prefills] == [55, 55]


@slow
@pytest.mark.parametrize("helper", [False, True])
def test_ranks_verify_drafts(tmp_path, helper):
    draft = fixed(tiny.dense(tmp_path / "small", seed=1) if helper else None)
    options = options_for(tiny.dense(tmp_path / "model"), draft, devices=("cpu", "cpu"), tensor_parallel=True)
    compare(options, graphs=helper)


@marked(WIDE)
@pytest.mark.parametrize("helper", [False, True])
def test_on_a_gpu(tmp_path, helper):
    draft = fixed(tiny.exl3(tmp_path / "small") if helper else None)
    with loaded(options_for(tiny.exl2(tmp_path / "model"), draft, devices=("cuda:0",), kernels="auto")) as (
        base,
        small,
    ):
        model = base.ready()
        plain = Engine(model, TOKENIZER, replace(base.options, draft=None))
        check_same(Engine(model, TOKENIZER, base.options, draft=small), plain)


@marked(WIDE)
def test_a_lone_request_has_the_same_logprobs_to_the_bit_on_a_gpu(tmp_path):
    options = options_for(tiny.exl2(tmp_path), fixed(match_min=1), devices=("cuda:0",), kernels="auto")
    sampling = Sampling(3.0, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.1, seed=1, allowed_tokens=FEW)
    request = Request(0, FEW * 3, 12, sampling, logprobs=3)
    with loaded(options) as (base, _):
        model = base.ready()
        (plain,) = run(Engine(model, TOKENIZER, replace(base.options, draft=None)), request)
        (drafted,) = run(Engine(model, TOKENIZER, base.options), request)
    assert model.alike_rows >= 4 and drafted.outputs == plain.outputs and min(drafted.end.drafts) > 0


def test_the_draft_model_outlasts_a_change_of_adapters(tmp_path):
    model = tiny.dense(tmp_path / "model", num_hidden_layers=1)
    adapters, request = (Adapter(random_adapter(tmp_path / "lora", model)),), Request(0, FEW, 9, GREEDY)
    with loaded(options_for(model, fixed(model))) as (base, draft):
        live = AdapterSwapper(base, TOKENIZER, draft)
        (before,) = run(live.engine, request)
        assert live.set_adapters(adapters).refusal is None
        (after,) = run(live.engine, request)
        (plain,) = run(Engine(base.adapted(adapters), TOKENIZER, replace(base.options, draft=None)), request)
    assert before.end.drafts == (6, 0) and after.end.drafts[1] > 0 and before.tokens != after.tokens == plain.tokens
    assert "drafts of 3 tokens from model (Llama" in live.info.summary and live.info.draft.cache_size == 512


@pytest.fixture
def memory(monkeypatch):
    """Sets the megabytes that are free."""

    def limit(size):
        for module in ("devices.budgets", "draft.loading"):
            monkeypatch.setattr(f"kodkod.engine.{module}.free_bytes", lambda name: int(size * MB))

    return limit


def long_pair(tmp_path, **settings):
    """Each model's cache takes 256 bytes a token, so 64 MB for its own context."""
    model, small = (tiny.dense(tmp_path / name, max_position_embeddings=2**18) for name in ("model", "small"))
    sizes = {"max_seq_len": None, "cache_size": None, "autosplit_reserve": (0,), "chunk_size": 2}
    return options_for(model, Drafting(small, 1), **sizes | settings)


def test_a_context_that_is_not_set_shrinks_for_both_models(tmp_path, memory):
    memory(40)
    with loaded(replace(options := long_pair(tmp_path), draft=None)) as (alone, _), loaded(options) as (base, draft):
        size = base.model.info.cache_size
        assert draft.info.cache_size == pytest.approx(size, rel=0.02)
        assert size == pytest.approx(alone.model.info.cache_size / 2, rel=0.1)


@pytest.mark.parametrize(
    ("draft_split", "message"),
    [
        ((), "the model needs .* Any one of these .* The draft model small takes .* draft_cache_mode to Q4"),
        ((MB / GB,), "The draft model small takes .* It may use 1.0 MB on cpu. .* raise draft_gpu_split"),
        ((1, 1), "The draft model small cannot be used. draft_gpu_split has 2 sizes"),
    ],
)
def test_a_pair_that_cannot_fit_is_refused_before_weights_are_read(tmp_path, memory, monkeypatch, draft_split, message):
    options = long_pair(tmp_path, max_seq_len=2**14)
    with loaded(replace(options, draft=None)) as (base, _):
        memory(1.5 * float(base.model.info.summary.partition(" MB")[0].rpartition("(")[2]))
    monkeypatch.setattr("kodkod.engine.loading.loader.load_segments", lambda *args: pytest.fail("weights were read"))
    options = replace(options, draft=replace(options.draft, gpu_split=draft_split))
    with pytest.raises(KodkodError, match=message), loaded(options):
        pass


def test_only_ordinary_tokens_must_agree(tmp_path):
    options = LoadOptions(tiny.dense(tmp_path / "model"), draft=Drafting(small := tiny.dense(tmp_path / "small")))
    content = json.loads((small / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    added = content["added_tokens"][0]
    vocabulary["<renamed>"], added["content"] = vocabulary.pop(added["content"], added["id"]), "<renamed>"
    (small / "tokenizer.json").write_text(json.dumps(content))
    check_draft(options)
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (small / "tokenizer.json").write_text(json.dumps(content))
    wanted = f"small has another vocabulary than model: 2 of .* Token {vocabulary['b']} is 'b' in the draft, and 'a' in"
    with pytest.raises(KodkodError, match=wanted):
        kodkod.load(options.folder, draft_model=small)


@slow
def test_the_python_api_drafts(tmp_path, caplog):
    folder, texts = tiny.dense(tmp_path, num_hidden_layers=1), set()
    common = {"devices": "cpu", "kernels": "reference", "dynamic_draft": False, "ngram_match_min": 1}
    for settings, drafts in (({"draft_mode": "disabled"}, False), ({}, True), ({"draft_model": folder}, True)):
        with kodkod.load(folder, **common, **settings) as model:
            texts.add(model.generate(tiny.PROMPT, max_tokens=12, seed=1))
            assert (model._open_engine()._drafter is not None) == drafts
    assert len(texts) == 1 and not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_mode": "medusa"}, "draft_mode is 'medusa'"),
        ({"draft_mode": "ngram", "draft_model": "x"}, "'model' if a draft_model is given"),
        ({"draft_model": 3}, "draft_model is 3"),
        ({"draft_model": "nowhere"}, "'nowhere' was not found"),
        ({"draft_mode": "ngram", "draft_num_tokens": -1}, "draft_num_tokens is -1"),
        ({"draft_mode": "ngram", "ngram_match_min": 0}, "ngram_match_min is 0"),
        ({"dynamic_draft": "no"}, "True or False"),
        ({"cpu_moe_offload_layers": -1}, "0 or more"),
    ],
)
def test_the_python_api_checks_its_draft_options(settings, message):
    with pytest.raises(KodkodError, match=message):
        kodkod.load(tiny.TOKENIZER, **settings)
