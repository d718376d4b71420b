"""Whole engines on a recurrent model: edits in a chat, and drafts."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.core import Engine
from kodkod.engine.parallel.leader import load_any
from kodkod.protocol.types import PAGE_SIZE, Drafting, LoadOptions, Request, Sampling
from kodkod.settings.schema import Settings
from kodkod.text.tokenizer import Tokenizer
from tests import families
from tests.engine.scripted import GREEDY, run
from tests.engine.tier.chats import assert_same, tokens

wide, slow = pytest.mark.wide, pytest.mark.slow
FEW = 40, 41, 42  # so that a random model repeats itself
ON_GPU = pytest.mark.gpu(cards="3090")


@contextmanager
def serving(options):
    loaded = load_any(Checkpoint(options.folder), options)
    try:
        yield Engine(loaded.ready(), Tokenizer(options.folder), loaded.options)
    finally:
        loaded.model.rank_group.close()


def ask(engine, prompt, count=3, salt=b""):
    return run(engine, Request(0, tuple(prompt), count, GREEDY, ignore_eos=True, logprobs=0, cache_salt=salt))[0]


def assert_edit_is_cheap_and_right(engine, text, at, tolerance=0):
    """An attention model would find every full page before the edit. Another salt gives a reply from no cache."""
    edited = [*text[:at], 2, *tokens(at, 9)]
    reply, fresh = ask(engine, edited), ask(engine, edited, salt=str(at).encode())
    assert reply.end.cached_tokens >= at // PAGE_SIZE * PAGE_SIZE - 512 > fresh.end.cached_tokens
    assert_same([reply], [fresh], tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=wide, id="defaults"),
        pytest.param({"max_batch_size": 1}, marks=slow, id="few slots"),
        pytest.param({"devices": ("cpu", "cpu"), "tensor_parallel": True}, marks=slow, id="ranks"),
    ],
)
def test_an_edit_goes_back_at_most_512_tokens_further_than_with_attention(tmp_path, settings):
    folder = families.build(tmp_path, "qwen3.5", max_position_embeddings=8192)
    with serving(replace(Settings().load_options(folder), **{"devices": ("cpu",)} | settings)) as engine:
        text = []
        for asked, answered in ((1300, 20), (30, 700), (1200, 70), (10, 5)):
            text += tokens(asked, asked)
            text += ask(engine, text, answered).tokens
        for at in (3150, 2020, 1130):  # in a long message, in a long reply, and in the first message
            assert_edit_is_cheap_and_right(engine, text, at)


@slow
@ON_GPU
def test_a_gpus_prefill_leaves_snapshots_on_its_way(tmp_path):
    folder = families.quantized(tmp_path, "qwen3.5", "exl2", max_position_embeddings=1280)
    with serving(LoadOptions(folder, devices=("cuda:0",), max_batch_size=1, sysmem_kv_cache=64)) as engine:
        text = tokens(0, 700)
        ask(engine, text, 1)
        edited = [*text[:540], 2]
        reply = ask(engine, edited)
        assert reply.end.cached_tokens == 512
        assert_same([reply], [ask(engine, edited, salt=b"other")], 0.05)


def assert_drafts_change_no_bits(options, requests):
    """Returns the engine's preemptions."""
    with serving(options) as engine:
        expected = [reply for batch in requests for reply in run(engine, *batch)]
    with serving(replace(options, draft=Drafting(tokens=7, dynamic=False))) as engine:
        replies = [reply for batch in requests for reply in run(engine, *batch)]
        assert_same(replies, expected)
        assert all(min(reply.end.drafts) > 0 for reply in replies)
        return engine.stats().preemptions


def repetitive(key, length, count, **fields):
    sampling = Sampling(2.0, seed=key, allowed_tokens=FEW)
    return Request(key, (key + 3, *(FEW * length)[:length]), count, sampling, logprobs=0, **fields)


@pytest.mark.parametrize(
    "name",
    [pytest.param("qwen3.5", marks=wide), *(pytest.param(name, marks=slow) for name in ("nemotron-h", "qwen3-next"))],
)
def test_drafts_change_no_bits_across_pages_bans_and_preemptions(tmp_path, name):
    sizes = {"max_seq_len": 256, "cache_size": 320, "max_batch_size": 3}
    options = LoadOptions(families.build(tmp_path, name), devices=("cpu",), **sizes)
    batch = [repetitive(0, 50, 150), repetitive(1, 40, 150, banned_strings=("ffg", "hgh")), repetitive(2, 30, 120)]
    assert assert_drafts_change_no_bits(options, [batch]) > 0


@slow
@ON_GPU
def test_drafts_change_no_bits_of_a_lone_request_on_a_gpu(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    folder = families.quantized(tmp_path, "qwen3.5", "exl2", **heads, linear_num_value_heads=1)
    options = LoadOptions(folder, devices=("cuda:0",), max_seq_len=256, cache_size=256, max_batch_size=1)
    assert_drafts_change_no_bits(options, [[repetitive(0, 50, 30)], [repetitive(1, 50, 30, banned_strings=("ffg",))]])
