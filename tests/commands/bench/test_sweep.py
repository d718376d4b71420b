"""Choosing launch settings from known times, and when they are saved."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kodkod.checkpoint.reader import Checkpoint
from kodkod.commands.bench import sweep
from kodkod.commands.bench.plan import PlanOverrides
from kodkod.commands.bench.source import first_layers, synthetic_source
from kodkod.commands.bench.sweep import Timing, choose_tuning
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.errors import KodkodError
from kodkod.kernels.choice.contests import Contests
from kodkod.kernels.ops.tuning import TUNABLE, Tuning, load_tuning
from kodkod.models.registry import read_architecture
from kodkod.protocol.types import LoadOptions
from tests import families


def timing(decode=1.0, prompts=1.0, backends=("tuned",)):
    return Timing(decode, prompts, list(backends))


def card(tuning):
    """Fastest with a fill of 32 and a threshold of 128. Four warps gain only 1%."""
    decode = {8: 1.2, 16: 1, 32: 0.8, 64: 0.9}[tuning.split_fill] * (0.99 if tuning.matmul_warps == 4 else 1)
    return timing(decode * (1 if tuning.fuse_tails else 1.1), 0.7 if tuning.direct_rows == 128 else 1)


def test_only_a_clear_winner_replaces_a_default():
    trials, noise, best = choose_tuning(card, [timing()] * 3)
    assert best == Tuning(split_fill=32, direct_rows=128) and set(noise.values()) == {0.02}
    times = {(trial.setting, trial.value): trial.relative_time for trial in trials}
    assert [times["split_fill", value] for value in (8, 16, 32, 64)] == pytest.approx([1.2, 1, 0.8, 0.9])
    assert times["fuse_tails", False] == pytest.approx(1.1)  # against the winners so far, not the defaults


def test_a_noisy_machine_keeps_the_default():
    _, noise, best = choose_tuning(card, [timing(), timing(1.25), timing()])
    assert best == Tuning(direct_rows=128) and noise["split_fill"] == pytest.approx(0.25)


def test_a_win_must_repeat():
    lucky = [timing(0.5)]
    assert choose_tuning(lambda _: lucky.pop() if lucky else timing(), [timing()])[2] == Tuning()


def test_a_value_that_fails_or_falls_back_cannot_win():
    def time(tuning):
        if tuning.split_fill == 64:
            raise KodkodError("It failed its check.")
        return timing() if tuning.fuse_tails else timing(0.5, backends=["portable"])

    trials, _, best = choose_tuning(time, [timing()])
    assert best == Tuning()
    assert [(trial.setting, trial.value) for trial in trials if trial.skipped] == [
        ("split_fill", 64),
        ("fuse_tails", False),
    ]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "changes"),
    [("deci", {}), ("qwen4-moe", {"layer_types": ["full_attention"] + ["linear_attention"] * 2, "ple_layer_ids": [3]})],
)
def test_a_shortened_model_has_its_other_lists_by_layer_cut(tmp_path, name, changes):
    whole = Checkpoint(families.build(tmp_path, name, **changes))
    blocks = read_architecture(first_layers(whole, 2).config, "it").blocks
    assert blocks == read_architecture(whole.config, "it").blocks[:2]


def test_a_shortened_model_keeps_its_layers_windows():
    whole = synthetic_checkpoint("tiny", "exl3", 4.0, layers=3)
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    whole.config |= {"architectures": ["MistralForCausalLM"], "layer_types": kinds, "sliding_window": 16}
    blocks = read_architecture(first_layers(whole, 2).config, "it").blocks
    assert [block.attention.window for block in blocks] == [None, 16] and whole.config["num_hidden_layers"] == 3


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sweep, "release_memory", lambda: None)
    return synthetic_source("tiny", "exl2", 4.0, LoadOptions(Path(), devices=("cpu",)))


def test_every_value_reaches_the_loader_and_a_cpu_saves_nothing(source, tmp_path, monkeypatch):
    loads, load = [], sweep.load_checkpoint

    def recording(checkpoint, options, tuning):
        loads.append(tuning)
        assert checkpoint.config["num_hidden_layers"] == 1
        return load(checkpoint, options, tuning=tuning)

    monkeypatch.setattr(sweep, "load_checkpoint", recording)
    report = sweep.measure_sweep(source, PlanOverrides(quick=True))
    assert all({getattr(tuning, name) for tuning in loads} == set(values) for name, values in TUNABLE.items())
    assert report.sweep.saved_to is None and not list(tmp_path.iterdir()) and "not timed on a GPU" in report.notes[0]


@pytest.mark.parametrize(("quick", "saved"), [(False, Tuning(split_fill=32, direct_rows=128)), (True, Tuning())])
def test_a_gpu_saves_the_winners_under_its_name(source, monkeypatch, quick, saved):
    monkeypatch.setattr(sweep, "_time", lambda source, plan, tuning: card(tuning))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some Card")
    loads = []

    def load(checkpoint, options, tuning):
        loads.append((Contests.current().mode, checkpoint.config["num_hidden_layers"], tuning.split_fill))

    monkeypatch.setattr(sweep, "load_checkpoint", load)
    monkeypatch.setattr(sweep, "timed_engine", lambda *_: None)
    sweep.measure_sweep(replace(source, device=torch.device("cuda:0")), PlanOverrides(quick=quick))
    assert load_tuning("Some Card") == saved and loads == [("retime" if quick else "sweep", 2, 32)]
