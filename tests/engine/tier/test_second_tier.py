"""Engines with a second tier, against the same engines without."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.loading.loader import load_base, load_model
from kodkod.engine.parallel.leader import load_any
from kodkod.engine.process.adapter_swap import AdapterSwapper
from kodkod.engine.tier import links, second_tier, store
from kodkod.engine.tier.sizes import TierSizes, tier_sizes
from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, CacheMode, Drafting, LoadOptions, Request, Sampling, TierStats
from kodkod.settings.schema import Settings
from kodkod.system.units import GB, MB
from kodkod.text.tokenizer import Tokenizer
from tests import families, tiny
from tests.engine.lora.adapters import random_adapter
from tests.engine.scripted import GREEDY, Reply, drain, run
from tests.engine.tier.chats import Latest, assert_only_new_tokens_are_read, assert_same, take_turns, tokens

wide, slow = pytest.mark.wide, pytest.mark.slow
ON_GPU = 0.05  # of a logprob: a prompt is cut into other steps when its start is cached


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def get(name, format="plain"):
        folder = tmp_path_factory.mktemp("model")
        if name == "llama":
            return tiny.dense(folder) if format == "plain" else tiny.exl2(folder, num_hidden_layers=2)
        return families.build(folder, name) if format == "plain" else families.quantized(folder, name, format)

    return get


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(store, "ThreadPoolExecutor", Latest)


def options_for(folder, size=256, **settings):
    sizes = {"max_seq_len": size, "cache_size": size, "chunk_size": 64, "max_batch_size": 1}
    return LoadOptions(folder, **{"devices": ("cpu",), "sysmem_kv_cache": 64} | sizes | settings)


def start(options):
    return Engine(load_model(options), Tokenizer(options.folder), options)


def ask(prompt, key=0, count=4):
    return Request(key, tuple(prompt), count, GREEDY, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("llama", {}, 0),
        ("llama", {"kernels": "reference", "cache_mode": CacheMode(8, 8)}, 0.01),
        pytest.param("llama", {"cache_mode": CacheMode(4, 4)}, 0, marks=slow),
        pytest.param("gemma3", {}, 0, marks=wide),
        pytest.param("qwen3.5", {}, 0, marks=wide),
        pytest.param("phi3", {}, 0, marks=wide),  # all of its layers have a window
    ],
)
def test_chats_that_take_turns_read_only_their_new_tokens(model, late, name, settings, tolerance):
    size, chats = (256, 3) if name == "llama" else (512, 4)
    options = options_for(model(name), size, **settings)
    engine = assert_only_new_tokens_are_read(start, options, size - 50, tolerance=tolerance, chats=chats)
    held = engine.stats().tier
    assert (held.window_pages > 0, held.snapshots > 0) == (name in ("gemma3", "phi3"), name == "qwen3.5")
    assert 0 < held.held <= held.capacity == 64 * MB


@wide
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_drafted_reply_is_not_read_again(model, late, name):
    """Each reply crosses the end of a page. A negative penalty makes it repeat itself, so lookup is often right."""
    options = options_for(model(name), 512, draft=Drafting(tokens=5, dynamic=False, match_min=1))
    sampling = Sampling(temperature=0.0, frequency_penalty=-3.0)
    expected, _ = take_turns(start(replace(options, sysmem_kv_cache=0, draft=None)), 350, 4, 2, 60, sampling)
    replies, read = take_turns(start(options), 350, 4, 2, 60, sampling)
    assert_same(replies, expected)
    assert read[4:] == [350 + 5 + 60 + 5 - 384] * 4 and all(reply.end.restored_tokens for reply in replies[4:])
    assert all(map(sum, zip(*(reply.end.drafts for reply in replies[:4]), strict=True)))  # accepted, and rejected


def test_a_reply_does_not_wait_for_a_newcomers_copies(model, late):
    options = options_for(model("llama"), 320, max_batch_size=2)
    engine = start(options)
    run(engine, ask(tokens(0, 300)), ask(tokens(1, 300), 1))
    requests, replies = [ask([5, 6], 0, 40), ask(tokens(0, 140), 1)], defaultdict(Reply)
    for request in requests:
        engine.submit(request)
        for _ in range(10):
            for event in engine.step():
                replies[event.id].add(event)
    assert (engine.stats().running, len(replies[0].tokens), replies[1].tokens) == (2, 20, [])
    assert drain(engine, replies)[1].end.restored_tokens == 128
    assert_same([replies[0], replies[1]], run(start(replace(options, sysmem_kv_cache=0)), *requests))


def test_a_change_of_adapters_empties_the_tier(model, tmp_path):
    options = options_for(folder := model("llama"))
    adapters = (Adapter(random_adapter(tmp_path, folder)),)
    swapper = AdapterSwapper(load_base(Checkpoint(folder), options), Tokenizer(folder))
    assert swapper.info.summary.endswith("a second tier in system memory of up to 64.0 MB for pages")
    before, _ = take_turns(swapper.engine, 200)
    assert swapper.set_adapters(adapters).refusal is None and swapper.engine.stats().tier == TierStats(64 * MB)
    after, _ = take_turns(swapper.engine, 200)
    assert after[0].logprobs != before[0].logprobs and after[-1].end.restored_tokens
    assert_same(after, take_turns(start(replace(options, adapters=adapters, sysmem_kv_cache=0)), 200)[0])


def test_a_failed_copy_stops_the_engine_and_gives_no_reply(model, monkeypatch):
    engine = start(options_for(model("llama")))
    take_turns(engine, 200, turns=1)

    def fail(*_):
        raise RuntimeError("lost")

    monkeypatch.setattr(links.HostLink, "load", fail)
    engine.submit(ask(tokens(0, 200)))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="lost"):
            engine.step()


def interrupt_once(monkeypatch, name, when):
    """Ctrl-C in a method of the store, after which the library cancels the open requests and takes new ones."""
    original = getattr(store.PageStore, name)

    def interrupted(self, *arguments):
        if not when(self, *arguments):
            return original(self, *arguments)
        monkeypatch.setattr(store.PageStore, name, original)
        raise KeyboardInterrupt

    monkeypatch.setattr(store.PageStore, name, interrupted)


def interrupted_in_a_return(model, monkeypatch, name, when):
    engine = start(options_for(model("llama")))
    expected, _ = run(engine, ask(tokens(0, 200)), ask(tokens(1, 250), 1))
    interrupt_once(monkeypatch, name, when)
    with pytest.raises(KeyboardInterrupt):
        run(engine, ask(tokens(0, 200)))
    engine.cancel(0)
    return engine, expected


def test_a_wait_for_copies_that_was_interrupted_is_taken_up_again(model, late, monkeypatch):
    engine, expected = interrupted_in_a_return(model, monkeypatch, "finished", lambda _, awaited=0: awaited)
    assert_same(run(engine, ask(tokens(0, 200))), [expected])


def test_copies_that_an_interrupt_lost_give_no_reply(model, late, monkeypatch):
    engine, _ = interrupted_in_a_return(model, monkeypatch, "start", lambda _, copies, awaited: copies)
    for _ in range(2):
        with pytest.raises(KodkodError, match="Load the model again"):
            run(engine, ask(tokens(0, 200)))
        engine.cancel(0)


@pytest.mark.parametrize(
    ("kv", "recurrent", "free", "expected"),
    [
        (None, None, 8 * GB, (GB, GB)),
        (None, None, 500 * GB, (8 * GB, 8 * GB)),
        (None, None, -GB, (0, 0)),
        (0, None, 8 * GB, (0, 0)),
        (0, 4096, 8 * GB, (0, 4 * GB)),  # TabbyAPI's sample
        (2048, None, 8 * GB, (GB, GB)),
        (2048, 0, 8 * GB, (2 * GB, 0)),
        (12288, 4096, 5 * GB, (3 * GB, GB)),
    ],
)
def test_the_sizes_follow_the_settings_and_free_memory(kv, recurrent, free, expected):
    options = Settings(sysmem_kv_cache=kv, sysmem_recurrent_cache=recurrent).load_options(Path())
    assert tier_sizes(options, free, recurrent=True) == TierSizes(*expected)


def test_the_default_is_a_quarter_of_what_is_free_and_too_much_is_cut(model, monkeypatch, caplog):
    monkeypatch.setattr(second_tier, "available_ram", lambda: 400 * MB)
    assert start(options_for(model("llama"), sysmem_kv_cache=None)).tier.sizes == TierSizes(100 * MB)
    assert "second tier" not in caplog.text
    assert start(options_for(model("llama"), sysmem_kv_cache=1024)).tier.sizes == TierSizes(300 * MB)
    assert "at most 300.0 MB and not 1.00 GB" in caplog.text


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=slow) for name in ("llama", "nemotron-h")), pytest.param("qwen3.5", marks=wide)]
)
def test_each_rank_keeps_its_shard(model, name):
    options = options_for(model(name), 256, kernels="reference")
    expected, _ = take_turns(start(replace(options, sysmem_kv_cache=0)), 200, chats=6)
    options = replace(options, devices=("cpu", "cpu"), tensor_parallel=True)
    loaded = load_any(Checkpoint(options.folder), options)
    try:
        replies, read = take_turns(Engine(loaded.ready(), Tokenizer(options.folder), options), 200, chats=6)
    finally:
        loaded.model.rank_group.close()
    assert_same(replies, expected, 0.01)
    assert max(read[6:]) < 64


@pytest.mark.gpu(cards="3090,3090")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("llama", {"devices": ("cuda:0",), "cache_mode": CacheMode(8, 8)}, marks=slow, id="one card"),
        pytest.param("llama", {"devices": ("cuda:0",), "kernels": "reference"}, marks=wide, id="reference"),
        pytest.param("llama", {"devices": ("cuda:0", "cuda:1")}, marks=slow, id="split"),
        pytest.param("llama", {"devices": ("cuda:1",), "gpu_layers": 1}, marks=slow, id="offload"),
        pytest.param("llama", {"devices": ("cuda:0", "cuda:1"), "tensor_parallel": True}, marks=slow, id="ranks"),
        pytest.param("qwen3.5", {"devices": ("cuda:0",)}, marks=slow, id="recurrent"),
        pytest.param("gemma3", {"devices": ("cuda:0",)}, marks=slow, id="window"),
    ],
)
def test_copies_beside_a_reply_on_gpus(model, name, settings):
    """Each chat comes back from system memory, and must give the reply that it gave from the card."""
    options = options_for(model(name, "exl2"), 320 if name != "gemma3" else 960, max_batch_size=2, **settings)
    loaded = load_any(Checkpoint(options.folder), options)
    try:
        engine, length = Engine(loaded.ready(), Tokenizer(options.folder), options), 130
        chats = [tokens(chat, length) for chat in range(3 if name != "gemma3" else 8)]
        expected = [[run(engine, ask(chat, count=2))[0] for _ in range(2)][1] for chat in chats]
        engine.submit(ask([5, 6], 9, 30))
        replies = run(engine, *(ask(chat, key, 2) for key, chat in enumerate(chats[:2])))
    finally:
        loaded.model.rank_group.close()
    assert [(reply.end.cached_tokens, reply.end.restored_tokens > 0) for reply in replies] == [(128, True)] * 2
    assert_same(replies, expected[:2], ON_GPU)


@slow
@pytest.mark.gpu
def test_snapshots_that_drafts_left_on_a_gpu_come_back_to_the_bit(model):
    """They are in FP16, and made from records. A cache with room for every chat gives the expected replies."""
    options = options_for(
        model("qwen3.5"), 192, devices=("cuda:0",), draft=Drafting(tokens=3, dynamic=False, match_min=1)
    )
    roomy = replace(options, cache_size=1024, max_batch_size=8, sysmem_kv_cache=0)
    turns = 110, 4, 2, 16, Sampling(temperature=0.0, frequency_penalty=-2.0)
    (expected, least), (replies, read) = (take_turns(start(each), *turns) for each in (roomy, options))
    assert read == least and read[4:] == [8] * 4 and all(reply.end.restored_tokens for reply in replies[4:])
    assert any(reply.end.drafts[0] for reply in replies[:4])
    assert_same(replies, expected)
