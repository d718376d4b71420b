"""What needs no card: the margin of a win, the budget, the record, and pinning."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kodkod.errors import KodkodError
from kodkod.kernels.choice import record
from kodkod.kernels.choice.budget import Budget, OutOfTime
from kodkod.kernels.choice.chooser import Chooser
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.choice.record import Record
from kodkod.kernels.choice.results import Choice, Trial, describe_winners
from kodkod.kernels.choice.timing import clear_winner
from kodkod.kernels.ops.tuning import Tuning, load_tuning, save_tuning

CPU = torch.device("cpu")
NAMES = "standard", "int8", "prefetch"


def choice(winner="int8"):
    return Choice(
        "product", "4 x 8", winner, (Trial("standard", 2.0), Trial("int8", 1.0), Trial("prefetch", None, "no"))
    )


@pytest.mark.parametrize(
    ("standard", "others", "winner"),
    [
        ([100] * 5, {"a": [97] * 5, "b": [90] * 5}, "b"),
        ([100] * 5, {"a": [99] * 5}, "standard"),
        ([90, 95, 100, 105, 110], {"a": [90] * 5}, "standard"),
        ([100] * 5, {"a": [60, 70, 80, 95, 110], "b": [90] * 5}, "b"),
        ([100] * 8 + [900], {"a": [90] * 8 + [900]}, "a"),
        ([100] * 5, {"a": [1, 101, 101, 101, 101]}, "standard"),
    ],
)
def test_a_win_must_pass_the_noise(standard, others, winner):
    assert clear_winner({"standard": standard, **others}) == winner


def test_the_budget_counts_only_contests_and_keeps_room_for_a_long_step():
    now = [0.0]
    budget = Budget(20, lambda: now[0])
    with pytest.raises(OutOfTime):
        for _ in range(10):
            now[0] += 100  # reading weights
            with budget.charging(), budget.charging():
                budget.begin_step()
                now[0] += 6
                budget.begin_step()
    assert budget.spent == 18


def test_one_slow_start_does_not_end_the_contests():
    now = [0.0]
    budget = Budget(20, lambda: now[0])
    with budget.charging(), pytest.raises(OutOfTime):
        for now[0] in range(11, 99):
            budget.begin_step()
    assert budget.spent == 20


def test_time_that_is_spared_is_left_for_later_contests():
    now = [0.0]
    budget = Budget(20, lambda: now[0])
    with budget.sparing(5), budget.charging(), pytest.raises(OutOfTime):
        for now[0] in range(1, 99):
            budget.begin_step()
    with budget.charging():
        budget.begin_step()
    assert budget.spent == 15


def test_the_record_tells_cards_versions_and_lists_apart(monkeypatch):
    save_tuning("Some Card", Tuning(split_fill=32))
    Record("Some Card").add(choice())
    assert Record("Some Card").find("product", "4 x 8", NAMES[::-1]) == choice()
    assert load_tuning("Some Card") == Tuning(split_fill=32)
    assert Record("Some Card").find("product", "4 x 8", NAMES[:2]) is None
    assert Record("Some Card").find("product", "4 x 9", NAMES) is None
    assert Record("some-card").choices() == []
    for name, versions in ((name, record.versions()) for name in ("kodkod", "kernels", "triton", "torch")):
        with monkeypatch.context() as patch:
            patch.setitem(versions, name, "another")
            assert Record("Some Card").choices() == []


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\x00{",
        b"[]",
        b"[" * 9999,
        {"card": "Another"},
        {"versions": {}},
        {"shape": "another"},
        {"winner": "absent"},
        {"winner": []},
        {"trials": [1]},
        {"trials": [{"candidate": name, "seconds": "fast"} for name in NAMES]},
    ],
    ids=lambda damage: str(damage)[:24],
)
def test_a_damaged_or_foreign_entry_is_ignored_and_replaced(damage):
    kept = Record("Some Card")
    kept.add(choice())
    (path,) = kept.folder.iterdir()
    path.write_bytes(
        damage if isinstance(damage, bytes) else json.dumps(json.loads(path.read_text()) | damage).encode()
    )
    assert kept.find("product", "4 x 8", NAMES) is None and kept.choices() == []
    kept.add(choice("standard"))
    assert kept.choices() == [choice("standard")]


def test_writers_at_once_agree_on_one_winner():
    with ThreadPoolExecutor(6) as pool:
        told = set(pool.map(lambda winner: Record("Some Card").add(choice(winner)), NAMES * 4))
    assert list(told) == Record("Some Card").choices() and len(list(Record("Some Card").folder.iterdir())) == 1


def offered(checked, *names):
    return {name: lambda name=name: lambda: checked.append(name) for name in ("standard", *names)}


def test_the_first_pinned_name_is_checked_once_and_a_cpu_holds_no_contest(monkeypatch):
    checked = []
    assert Chooser.of(CPU).choose("a", "b", offered(checked, "int8")) == "standard"
    monkeypatch.setenv("KODKOD_CANDIDATES", "prefetch, int8,fp16-sums,")
    chooser = Chooser.of(CPU)
    assert [chooser.choose("a", "b", offered(checked, "fp16-sums", "int8")) for _ in "12"] == ["int8"] * 2
    assert chooser.choose("a", "b", offered(checked, "fp16-sums")) == "fp16-sums"  # as on another backend
    assert checked == ["int8", "fp16-sums"]


def test_without_int8_not_even_a_pin_in_an_inner_load_brings_it_back(monkeypatch):
    monkeypatch.setenv("KODKOD_CANDIDATES", "int8,fp16-sums")
    with Contests(int8=False).held(), Contests().held() as contests:
        assert Chooser.of(CPU).choose("a", "b", offered([], "int8", "fp16-sums")) == "fp16-sums"
        assert Chooser(CPU, ["int8-wide"], contests).choose("a", "b", offered([], "int8-wide")) == "standard"
    assert Chooser.of(CPU).choose("a", "b", offered([], "int8")) == "int8"


@pytest.mark.parametrize("name", ["int4", "int8-wide", "Standard"])
def test_an_unknown_name_is_refused(monkeypatch, name):
    monkeypatch.setenv("KODKOD_CANDIDATES", f"prefetch,{name}")
    with pytest.raises(KodkodError, match=f"KODKOD_CANDIDATES names '{name}'.*standard, fp16-sums, int8"):
        Chooser.of(CPU)


def test_winners_are_counted_by_operation():
    choices = [choice("standard"), choice(), choice(), Choice("sampling", "", "fused-sampling")]
    assert describe_winners(choices) == "product: int8 (2 shapes), standard (1); sampling: fused-sampling"
