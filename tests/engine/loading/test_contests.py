"""A whole load's contests, with candidates that every device's kernels are made to offer."""

import logging

import pytest

import kodkod
from kodkod.engine.core import Engine
from kodkod.engine.layers.model import Segment
from kodkod.engine.loading.loader import load_model
from kodkod.engine.process.adapter_swap import load_engine
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.dispatch import Kernels
from kodkod.protocol.types import LoadOptions
from kodkod.text.tokenizer import Tokenizer
from tests import tiny
from tests.kernels.device import DEVICE


@pytest.fixture
def met(tmp_path, monkeypatch):
    """The chooser and the winner of each contest, of which each layer's cache holds one."""
    met, attention = [], Kernels.attention

    def contested(kernels, spec, *rest):
        idle = dict.fromkeys(("standard", "int8"), lambda: lambda: None)
        met.append((kernels.chooser, kernels.chooser.choose("cache", str(spec.key_bits), idle)))
        return attention(kernels, spec, *rest)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Kernels, "attention", contested)
    return met


@pytest.mark.parametrize(("allowed", "winner"), [(True, "int8"), (False, "standard")])
def test_a_model_and_its_draft_share_their_contests_and_int8_prefill(tmp_path, monkeypatch, met, allowed, winner):
    monkeypatch.setenv("KODKOD_CANDIDATES", "int8")
    folder = tiny.dense(tmp_path / "model")
    options = {"devices": "cpu", "kernels": "reference", "max_seq_len": 128, "int8_prefill": allowed}
    kodkod.load(folder, draft_model=folder, **options).close()
    choosers, winners = map(set, zip(*met, strict=True))
    assert len(choosers) == 2 and len({chooser.contests for chooser in choosers}) == 1 and winners == {winner}


def test_the_matrices_leave_time_for_the_contest_of_overlap(tmp_path, monkeypatch):
    limits, attention = [], Kernels.attention

    def note(*_):
        limits.append(Contests.current().budget.seconds)
        return False

    monkeypatch.setattr(Kernels, "attention", lambda *given: note() or attention(*given))
    monkeypatch.setattr(Segment, "choose_overlap", note)
    monkeypatch.setattr("kodkod.engine.loading.loader.self_check_rows", lambda *_: (1,))
    load_model(LoadOptions(tiny.dense(tmp_path), max_seq_len=64, devices=("cpu",), kernels="reference"))
    assert max(limits[:-1]) <= 15 and limits[-1] == 20


@pytest.mark.gpu(virtual=True, cards="tiny")
@pytest.mark.wide
def test_the_bar_ends_after_the_engines_contests_and_the_log_names_the_winners(tmp_path, monkeypatch, met, caplog):
    from tests.virtual_gpu.cuda.graphs import spend

    folder, steps, start = tiny.dense(tmp_path / "model"), [], Engine.__init__

    def contested(*arguments, **options):
        ways = {"standard": lambda: lambda: spend(1), "fused-sampling": lambda: lambda: None}
        Chooser.of(DEVICE).choose("a test's step", "", ways, eager=True)
        start(*arguments, **options)

    monkeypatch.delenv("KODKOD_CANDIDATES")
    monkeypatch.setattr(Engine, "__init__", contested)
    options = LoadOptions(folder, max_seq_len=64, max_batch_size=1, kernels="portable")
    with caplog.at_level(logging.INFO, "kodkod"):
        load_engine(options, Tokenizer(folder), lambda _: None, progress=lambda *step: steps.append(step))
    contests = len(met[0][0].contests.decided)
    assert contests >= 2 and [step for step in steps if step[0] == step[1]] == [steps[-1]] == [(4 + contests,) * 2]
    assert steps[-2] == (3 + contests, 4 + contests) and [done for done, _ in steps] == sorted(
        done for done, _ in steps
    )
    assert "cache: standard" in caplog.text and "a test's step: fused-sampling" in caplog.text
