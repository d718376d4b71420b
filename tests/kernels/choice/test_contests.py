"""Contests on virtual cards, whose clocks move only by what a candidate spends."""

import logging
from collections import Counter
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from kodkod.errors import KodkodError
from kodkod.kernels.choice import contest, timing
from kodkod.kernels.choice.budget import Budget
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.choice.record import Record
from kodkod.kernels.ops.recording.dry_run import dry_run
from tests.kernels.device import DEVICE

pytestmark = [pytest.mark.gpu(virtual=True, cards="tiny,tiny"), pytest.mark.wide]


def spend(seconds):
    from tests.virtual_gpu.cuda import graphs

    graphs.spend(seconds)


class Field:
    """Candidates by name. Each is the seconds that it takes, its work, or the error of its check."""

    def __init__(self, **ways):
        self.ways, self.checked, self.calls = {"standard": 1.0, **ways}, [], Counter()

    def choose(self, contests=None, shape="4 x 8", device=DEVICE, **options):
        candidates = {name: partial(self._prepare, name) for name in self.ways}
        return Chooser(device, contests=contests).choose("product", shape, candidates, **options)

    def _prepare(self, name):
        self.checked.append(name)
        if isinstance(way := self.ways[name], Exception):
            raise way

        def work():
            self.calls[name] += 1
            way() if callable(way) else spend(way)

        return work


def recorded():
    return Record(torch.cuda.get_device_name()).choices()


def test_the_fastest_wins_and_is_then_checked_but_not_timed(caplog):
    with caplog.at_level(logging.INFO, "kodkod"), Contests().held() as contests:
        assert Field(int8=0.5, prefetch=0.7).choose(contests) == "int8"
    assert "Choices on cuda:0. product: int8" in caplog.text
    assert [trial.seconds for trial in recorded()[0].trials] == pytest.approx([1, 0.5, 0.7], abs=1e-5)
    later = Field(int8=9.0, prefetch=0.1)
    assert later.choose() == "int8" and later.checked == ["int8"] and later.calls == {"int8": 1}
    assert later.choose(Contests(int8=False)) == "prefetch"


@pytest.mark.parametrize("eager", [False, True])
def test_without_injected_times_the_standard_wins(eager):
    x = torch.zeros(4096, device=DEVICE)
    assert Field(standard=lambda: [x.add_(1) for _ in range(9)], int8=lambda: None).choose(eager=eager) == "standard"


def test_graphs_are_timed_in_alternating_turns_each_after_a_flush(monkeypatch):
    from tests.virtual_gpu.cuda import streams

    order, sizes = [], []

    class Flush:
        device = DEVICE

        def __init__(self, device):
            sizes.append(timing.flush_buffer(device).nbytes)

        def sum(self):
            order.append("-")
            spend(50)

    monkeypatch.setattr(contest, "flush_buffer", Flush)
    ways = {name: partial(streams.submit, 0, partial(order.append, name[0]), []) for name in ("standard", "int8")}
    Field(**ways).choose(Contests(budget=Budget(20, lambda: 0.0)))
    assert "".join(order).endswith("-s-i-i-s" * 7 + "-s-i") and recorded()[0].trials[0].seconds < 1
    assert sizes[0] >= 2 * torch.cuda.get_device_properties(0).L2_cache_size


def test_work_that_waits_for_the_card_needs_an_eager_contest(caplog):
    field = Field(int8=lambda: torch.ones(1, device=DEVICE).item(), prefetch=0.5)
    assert field.choose(eager=True) == "int8" and not caplog.text
    assert field.choose(shape="captured") == "prefetch" and "int8 is out" in caplog.text


def test_a_failure_loses_and_only_a_wrong_result_is_warned_of(caplog):
    field = Field(int8=ValueError("its result is off by 9%"), huge=lambda: torch.empty(1 << 40, device=DEVICE), ok=0.9)
    contests = Contests()
    assert [field.choose(contests, shape) for shape in "ab"] == ["ok", "ok"]
    (warning,) = caplog.messages
    assert "int8 is out" in warning and "off by 9%" in warning
    assert recorded()[0].trials[1].skipped == "it ran out of memory"
    assert Field(standard=torch.OutOfMemoryError(), int8=0.1).choose() == "standard"


def test_a_recorded_winner_that_fails_is_struck_off_unless_it_only_lacks_memory(caplog):
    Field(int8=0.5).choose()
    assert Field(int8=torch.OutOfMemoryError()).choose() == "standard" and "does without int8" in caplog.text
    assert Field(int8=0.5).choose() == "int8"
    assert Field(int8=ValueError("wrong")).choose() == "standard" and "int8 is out" in caplog.text
    assert Field(int8=0.5).choose() == "standard"


@pytest.mark.parametrize("call", [1, 2], ids=["in its check", "in its capture"])
def test_a_lost_device_stops_the_load_and_the_next_leaves_the_candidate_out(monkeypatch, call):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def wreck():
        if field.calls["int8"] == call:
            patch.setattr(torch.cuda, "synchronize", fault)
            patch.setattr(torch.cuda, "empty_cache", fault)

    with monkeypatch.context() as patch:
        field = Field(int8=wreck)
        stops = pytest.raises(KodkodError, match=r"int8 for product .*illegal.*Start again.*CANDIDATES=standard")
        with stops, Contests().held() as contests:
            try:
                field.choose(contests)
            except KodkodError as error:
                raise KodkodError("The self-check's own advice.") from error
    torch.cuda.synchronize()
    later = Field(int8=0.1)
    assert later.choose() == "standard" and not later.checked


def test_cards_share_the_budget_and_what_it_cut_stays_standard_until_a_sweep(caplog):
    field = Field(int8=0.5)
    budget = Budget(20, lambda: 3.0 * len(field.checked))
    with caplog.at_level(logging.INFO, "kodkod"), Contests(budget=budget).held() as contests:
        winners = [field.choose(contests, str(n), torch.device("cuda", n % 2)) for n in range(5)]
    assert winners == ["int8"] * 2 + ["standard"] * 3 and budget.spent <= 20 and "no time for 3 contests" in caplog.text
    assert [field.choose(shape=str(n)) for n in range(5)] == winners
    assert field.choose(Contests(budget=budget), "0") == "int8"
    assert field.choose(Contests(mode="retime"), "4") == "int8" and field.choose(shape="4") == "standard"
    assert field.choose(Contests(mode="sweep"), "4") == field.choose(shape="4") == "int8"
    assert [choice.shape for choice in recorded()] == ["0", "1", "4"] and field.choose(shape="3") == "int8"


@triton.jit
def _fill(out):
    tl.store(out + tl.arange(0, 32), 1.0)


def test_compiling_is_not_charged(monkeypatch):
    compiled, x = [], torch.zeros(32, device=DEVICE)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: compiled.append(1))
    field = Field(int8=lambda: _fill[(1,)](x, num_warps=1, enable_fp_fusion=True))
    budget = Budget(20, lambda: 100.0 * len(compiled) + field.calls["int8"])
    assert field.choose(Contests(budget=budget)) == "int8" and compiled and budget.spent == field.calls["int8"]


def test_a_winner_that_cannot_be_recorded_is_not_used(tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    field, contests = Field(int8=0.5), Contests()
    assert [field.choose(contests, shape) for shape in "ab"] == ["standard"] * 2 and len(field.checked) == 2
    (warning,) = caplog.messages
    assert "XDG_CACHE_HOME" in warning


def test_the_winner_of_a_process_that_finished_first_is_taken():
    other = Field(int8=0.9, prefetch=0.8)
    field = Field(int8=lambda: other.checked or other.choose(), prefetch=2.0)
    assert field.choose(eager=True) == "prefetch" == recorded()[0].winner


def test_a_dry_run_launches_what_the_contest_will_and_decides_nothing():
    field, contests, steps = Field(int8=0.5, prefetch=ValueError()), Contests(), []
    with contests.watched(lambda *step: steps.append(step)):
        with dry_run():
            assert [field.choose(contests, shape) for shape in "aab"] == ["standard"] * 3
        assert field.calls == {"standard": 2, "int8": 2} and not recorded()
        assert [field.choose(contests, shape) for shape in "ab"] == ["int8"] * 2
    assert list(dict.fromkeys(steps)) == [(0, 1), (0, 2), (1, 2), (2, 2)]
    field.checked.clear()
    with dry_run():
        assert field.choose(shape="a") == "int8" and field.checked == ["int8"]
