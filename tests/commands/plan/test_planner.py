"""From settings to a context, and the advice when it does not fit, for a real model's shapes on described cards."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from kodkod.engine.devices.placement import Context
from kodkod.engine.planning.advice import advise, require_fit
from kodkod.engine.planning.choice import choose
from kodkod.engine.planning.planner import Device, Planner
from kodkod.engine.synthetic.checkpoint import outline_at
from kodkod.errors import KodkodError
from kodkod.kernels.ops.costs import Costs
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.system.units import GB

MISTRAL = json.loads((Path(__file__).parents[2] / "data/configs/mistral-7b-v0.3.json").read_text())


def planner(*gigabytes, bits=4.0, layers=8, **settings):
    """Of a quarter of Mistral 7B, which has 0.9 GB of weights on a card and 32 KB of FP16 cache for each token."""
    options = LoadOptions(Path("model"), **settings)
    devices = [
        Device(f"cuda:{n}", int(size * GB), Costs(), GB * bool(options.gpu_split)) for n, size in enumerate(gigabytes)
    ]
    return Planner(outline_at("model", MISTRAL | {"num_hidden_layers": layers}, bits), options, devices)


@pytest.mark.parametrize(
    ("settings", "expected", "warning"),
    [
        ({}, Context(32768, 32768), None),
        ({"max_seq_len": 100}, Context(100, 128), None),
        ({"cache_size": 65536}, Context(32768, 65536), None),
        ({"cache_size": 500}, Context(512, 512), None),
        ({"max_seq_len": 1000, "cache_size": 512}, Context(512, 512), "cut from 1000"),
        ({"max_seq_len": 65536}, Context(65536, 65536), "made for 32768"),
    ],
)
def test_context_and_cache_sizes(caplog, settings, expected, warning):
    assert require_fit(planner(24, **settings)).context == expected
    assert warning in caplog.text if warning else not caplog.records


@pytest.mark.parametrize("cache_size", [None, "auto"])
def test_an_unset_context_shrinks_to_the_largest_with_a_warning(caplog, cache_size):
    context = require_fit(planner(2.5, cache_size=cache_size)).context
    assert f"cut to {context.max_seq_len}" in caplog.text and "Q4" in caplog.text
    assert choose(planner(2.5, max_seq_len=context.max_seq_len)).placement.fits
    assert not choose(planner(2.5, max_seq_len=context.max_seq_len + 64)).placement.fits


def test_a_useless_context_is_not_chosen_unasked():
    exact = planner(24).place(Context(128, 128)).usages[0].total
    with pytest.raises(KodkodError, match="Lower max_seq_len to 128 or less"):
        require_fit(planner(exact / GB))


@pytest.mark.parametrize(("cards", "shared"), [((6,), False), ((4, 3), False), ((4, 3), True)])
def test_an_automatic_cache_takes_what_is_free(cards, shared):
    placement = require_fit(planner(*cards, max_seq_len=4096, cache_size="auto", tensor_parallel=shared))
    assert placement.context.max_seq_len == 4096 and placement.fits
    assert sum(used.total for used in placement.usages) > 0.9 * sum(cards) * GB


def test_an_automatic_cache_leaves_system_memory_that_no_batch_could_use():
    options = LoadOptions(Path("model"), max_seq_len=1000, cache_size="auto", max_batch_size=3)
    on_cpu = Planner(planner(1).checkpoint, options, [Device("cpu", 500 * GB, Costs(False, False, False))])
    assert require_fit(on_cpu).context == Context(1000, 3 * 1024)


@pytest.mark.parametrize(
    ("cards", "settings", "kinds"),
    [
        ((2.65,), {"max_seq_len": 32768}, ["cache_mode", "max_seq_len", "chunk_size", "bpw", "extra_gb"]),
        ((3,), {"max_seq_len": 4096, "cache_size": 2**18}, ["cache_size", "cache_mode cache_size", "extra_gb"]),
        ((1,), {"max_seq_len": 4096}, ["extra_gb"]),
        ((1.4, 1.4), {"max_seq_len": 32768, "tensor_parallel": True}, None),
        ((1.7, 1.4), {"max_seq_len": 32768}, None),
    ],
)
def test_each_piece_of_advice_works_alone(cards, settings, kinds):
    short = planner(*cards, **settings)
    miss = choose(short).placement
    changes = advise(short, miss.context)
    assert not miss.fits and (kinds is None or [" ".join(change.settings) for change in changes] == kinds)
    for change in changes:
        new = dict(change.settings)
        extra, bits = new.pop("extra_gb", 0), new.pop("bpw", 4.0)
        new |= {"cache_mode": CacheMode.parse(new["cache_mode"])} if "cache_mode" in new else {}
        assert choose(planner(*(size + extra for size in cards), bits=bits, **settings | new)).placement.fits, change
        assert all(f"{value:g}" in change.text for value in change.settings.values() if type(value) in (int, float))


def test_advice_gives_up_no_more_than_it_must():
    short = planner(2.65, max_seq_len=32768)
    advised = {key: value for change in advise(short, Context(32768, 32768)) for key, value in change.settings.items()}
    assert advised["cache_mode"] == "Q8"
    longer = Context(advised["max_seq_len"] + 64, advised["max_seq_len"] + 64)
    assert not short.fits(longer)
    assert not short.varied(replace(short.options, chunk_size=2 * advised["chunk_size"])).fits(Context(32768, 32768))
    assert not choose(planner(2.65, bits=advised["bpw"] + 0.25, max_seq_len=32768)).placement.fits
    assert not choose(planner(2.65 + advised["extra_gb"] - 0.1, max_seq_len=32768)).placement.fits


def test_a_card_that_holds_the_others_back_is_named(caplog):
    short = planner(24, 0.3, max_seq_len=8192, tensor_parallel=True)
    first, *_, turns, more = advise(short, Context(8192, 8192))
    assert (first.settings, turns.settings) == ({"devices": "cuda:0"}, {"tensor_parallel": False})
    assert more.text.endswith("GB more on cuda:1.")
    require_fit(planner(24, 0.4, tensor_parallel=True))
    assert "leave cuda:1 out of devices" in caplog.text


def test_shares_follow_memory_but_cards_that_are_alike_get_equal_ones():
    def fractions(*cards):
        return require_fit(planner(*cards, tensor_parallel=True)).fractions

    assert fractions(23.5, 22.4) == (0.5, 0.5)
    assert fractions(24, 12, 12) == (0.5, 0.25, 0.25)


def test_weight_moves_off_a_rank_that_would_overflow():
    """Equal claims, of which one card can meet only a part."""
    placement = require_fit(planner(1.5, 3, max_seq_len=32768, gpu_split=(1, 1), tensor_parallel=True))
    assert placement.fractions[0] < 0.4
