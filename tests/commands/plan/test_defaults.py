"""What the plan makes of settings that were left unset, and that its decisions are the ones that serve."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

from kodkod.engine.devices.placement import Context
from kodkod.engine.planning.advice import settled_fit
from kodkod.engine.planning.defaults import settle
from kodkod.engine.planning.planner import Device
from kodkod.engine.process.adapter_swap import load_engine
from kodkod.errors import KodkodError
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import CacheMode, Request
from kodkod.settings.schema import Settings
from kodkod.system.units import GB, MB
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.commands.plan.test_planner import planner
from tests.engine.scripted import GREEDY, run

FP16, Q8 = CacheMode(), CacheMode(8, 8)
WHOLE = Context(32768, 32768)
EVERY = {"max_batch_size": 32, "chunk_size": 2048, "cache_mode": FP16}
BASE = planner(24)


def on(*sizes, **settings):
    """A quarter of Mistral 7B under a user's settings, on cards with these budgets in bytes."""
    options = Settings(**{"draft_mode": "disabled"} | settings).load_options(Path("model"))
    return BASE.varied(options, [Device(f"cuda:{n}", size, Costs()) for n, size in enumerate(sizes)])


def need(context=WHOLE, **settings):
    return on(24 * GB, **settings).place(context).usages[0].total


def decided(*sizes, **settings):
    options, placement = settled_fit(on(*sizes, **settings))
    return options.max_batch_size, options.chunk_size, options.cache_mode, placement.context.max_seq_len


def test_nothing_is_given_up_while_all_fits(caplog):
    assert decided(need()) == (32, 2048, FP16, 32768) and not caplog.records


@pytest.mark.parametrize("asked", [{}, {"max_seq_len": 32768}, {"cache_size": 32768}], ids=str)
def test_steps_give_way_first_and_then_the_cache_mode(caplog, asked):
    least = need(max_batch_size=4, chunk_size=512)
    assert decided(need() - 1, **asked) == (24, 2048, FP16, 32768)
    assert decided(least, **asked) == (4, 512, FP16, 32768)
    assert "max_batch_size is 4 instead of 32 and chunk_size is 512 instead of 2048" in caplog.text
    assert decided(least - 1, **asked) == (32, 2048, Q8, 32768)  # which makes room for whole steps again
    assert "To make room for the context, cache_mode is Q8 instead of FP16." in caplog.text


def test_only_then_is_an_open_context_cut_and_a_set_one_refused(caplog):
    short = need(Context(16384, 16384), max_batch_size=4, chunk_size=512, cache_mode=Q8)
    batch, chunk, mode, length = decided(short)
    assert batch <= 8 and (chunk, mode) == (512, Q8) and 0.98 * 16384 <= length <= 16384
    assert f"cut to {length}" in caplog.text
    with pytest.raises(KodkodError, match=r"Lower max_seq_len to 16384 or less.*already stepped down"):
        decided(short, max_seq_len=32768)
    assert decided(short, max_seq_len=16384) == (4, 512, Q8, 16384)


@pytest.mark.parametrize("key", EVERY)
def test_what_was_set_is_never_changed(key):
    options, placement = settled_fit(on(need(Context(4096, 4096)), **{key: EVERY[key]}))
    assert placement.context.max_seq_len > 4096
    assert [name for name, value in EVERY.items() if getattr(options, name) == value] == [key]


def test_a_chunk_does_not_shrink_below_a_batch_size_that_was_set():
    budget = need(Context(2048, 2048), max_batch_size=200, chunk_size=200, cache_mode=Q8)
    assert decided(budget, max_batch_size=200)[:2] == (200, 200)


def test_a_context_of_little_use_comes_with_advice(caplog):
    assert decided(need(Context(704, 704)), **EVERY)[3] == 704
    assert "Only 704 tokens of context fit" in caplog.text and "room for 4096: (1) Set" in caplog.text
    caplog.clear()
    assert decided(need(Context(704, 704)), max_seq_len=704)[3] == 704 and "Only" not in caplog.text


def test_drafts_that_nobody_asked_for_never_stop_a_load(caplog):
    exact = {"max_seq_len": 32768, **EVERY}
    assert settled_fit(on(need(), draft_mode="model", **exact))[0].draft is None
    assert "Drafting is off" in caplog.text and "draft_mode to ngram to have" in caplog.text  # it has no head
    with pytest.raises(KodkodError, match="Not enough memory"):
        settled_fit(on(need(), draft_mode="ngram", **exact))


@pytest.mark.parametrize(("tokens", "kept"), [(4096, False), (16384, True)])
def test_they_may_cost_some_of_an_open_context_but_not_a_useful_one(tokens, kept):
    options, placement = settled_fit(on(need(Context(tokens, tokens)), draft_mode="model", **EVERY))
    assert (options.draft is not None) == kept == (placement.context.max_seq_len < tokens)


def test_they_move_no_layer_to_the_cpu_where_all_would_fit_without(caplog):
    exact = {"max_seq_len": 32768, "gpu_layers": "auto", **EVERY}
    for mode, offloads in (("model", False), ("ngram", True)):
        tight = on(need(), draft_mode=mode, **exact)
        tight.ram = Device("cpu", 500 * GB, Costs(False, False, False))
        options, placement = settled_fit(tight)
        assert (options.draft is not None) == bool(placement.spans[0]) == offloads
    assert "Drafting is off, since it would move" in caplog.text


def test_the_log_says_what_they_cost(caplog):
    least = {"max_batch_size": 4, "chunk_size": 512}
    assert decided(need(**least), draft_mode="model")[2] == Q8
    assert "draft_mode set to disabled, replies may be slower, but cache_mode would stay FP16." in caplog.text
    assert decided(need(Context(8192, 8192), **least, cache_mode=Q8), draft_mode="model")[3] < 7000
    assert "but about 8192 tokens of context would fit." in caplog.text


def test_settling_twice_changes_nothing():
    once = settle(on(need() - 400 * MB, draft_mode="model"))
    twice = settle(once.planner)
    assert once.notes and not twice.notes and twice.planner.options == once.planner.options


@pytest.mark.parametrize(
    ("cards", "settings"), [((12,), {}), ((6, 6), {"tensor_parallel": True}), ((12, 12), {})], ids=str
)
def test_an_unset_cache_takes_spare_memory_but_leaves_two_gb_and_unneeded_cards(cards, settings):
    placement = settled_fit(on(*(size * GB for size in cards), **settings))[1]
    left = [size * GB - used.total for size, used in zip(cards, placement.usages, strict=True) if used.total]
    assert placement.context.max_seq_len == 32768 and len(left) == (2 if settings else 1)
    assert 2 * GB <= min(left) < 2 * GB + 4 * MB
    assert [load.budget for load in placement.loads] == [size * GB for size in cards]  # for later adapters


def test_it_grows_no_further_than_a_batch_could_use_and_never_in_system_memory():
    assert settled_fit(on(12 * GB, max_seq_len=1000, max_batch_size=3))[1].context == Context(1000, 3 * 1024)
    assert settled_fit(on(12 * GB, cache_size=32768))[1].context == WHOLE
    cpu = BASE.varied(on(1).options, [Device("cpu", 500 * GB, Costs(False, False, False))])
    assert settled_fit(cpu)[1].context == WHOLE


@pytest.mark.parametrize(
    "more",
    [{}, {"draft_model_name": "draft"}, pytest.param({"tensor_parallel": True}, marks=pytest.mark.slow)],
    ids=["alone", "draft", "ranks"],
)
def test_the_decisions_reach_the_engine_and_outlast_an_adapter_swap(tmp_path, caplog, more):
    folder = tiny.dense(tmp_path / "model", max_position_embeddings=2**17)
    tiny.dense(tmp_path / "draft", num_hidden_layers=1)
    ranks = 2 if "tensor_parallel" in more else 1
    settings = Settings(devices=("cpu",) * ranks, kernels="reference", draft_model_dir=tmp_path, **more)
    options = replace(settings.load_options(folder), gpu_split=(0.08,) * ranks)
    groups = []
    try:
        with caplog.at_level(logging.WARNING):
            live = load_engine(options, Tokenizer(folder), groups.append)
        info = live.info
        assert info.cache_mode == Q8 and info.chunk_size == 512 and "cache_mode is Q8" in caplog.text
        for swapped in (False, True):
            assert not swapped or live.set_adapters(()).restarted
            passes = live.engine.passes
            run(live.engine, Request(0, (5,) * 600, 1, GREEDY))
            assert live.engine.passes - passes == 2
            assert live.engine._scheduler.batch_slots == info.max_batch_size
    finally:
        for group in groups:
            group.close()
