"""`kodkod plan`, as it is typed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from kodkod import cli
from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.loading.loader import load_model
from kodkod.errors import KodkodError
from kodkod.protocol.types import CacheMode, LoadOptions
from kodkod.system.units import GB
from tests.cases import slow_but
from tests.engine.loading.test_footprint import held_bytes
from tests.engine.parallel.models import EXL2, EXL3
from tests.hub.fake_hub import REPO, hub_with, point_client_at

LLAMA, MISTRAL = (Path(__file__).parents[2] / f"data/configs/{n}.json" for n in ("llama-3.1-70b", "mistral-7b-v0.3"))


@pytest.fixture
def text(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        options = cli.parse_arguments(["plan", *map(str, arguments)])
        options.run(options)
        return capsys.readouterr().out

    return run


@pytest.fixture
def plan(text):
    return lambda *arguments: json.loads(text(*arguments, "--json"))


def test_llama_70b_runs_on_one_24_gb_card_with_enough_system_memory(plan, monkeypatch):
    monkeypatch.setattr("kodkod.engine.devices.budgets.available_ram", lambda: 64 * GB)
    flags = LLAMA, "--bpw", "4.0", "--gpus", "24", "--max-seq-len", 8192
    flags += "--chunk-size", 2048, "--cache-mode", "FP16", "--draft-mode", "disabled"
    layers = next(c["settings"]["gpu_layers"] for c in plan(*flags)["changes"] if "gpu_layers" in c["settings"])
    found = plan(*flags, "--gpu-layers", "auto")
    assert found["fits"] and 40 < layers < 52  # a layer and its cache take 0.43 GB
    layers -= 1  # auto leaves the margin for a desktop
    assert [(row["name"], row["layers"]) for row in found["devices"]] == [("cpu", 80 - layers), ("cuda:0", layers)]


def test_llama_70b_needs_two_24_gb_cards(plan, monkeypatch):
    monkeypatch.setattr("kodkod.engine.devices.budgets.available_ram", lambda: 8 * GB)
    one = plan(LLAMA, "--bpw", "4.0", "--gpus", "24")
    assert not one["fits"] and set(one["largest_context"].values()) == {0}
    assert [list(change["settings"]) for change in one["changes"]] == [["bpw"], ["extra_gb"]]
    # Of its 70.55 billion weights, 1.05 are the head, at 6 bits, and as many the embedding, in FP16 on the host.
    assert one["weight_bytes"] == pytest.approx(68.45e9 / 2 + 1.05e9 * 6 / 8, rel=0.005)
    assert one["host_bytes"] == 128256 * 8192 * 2
    for flags in ((), ("--tensor-parallel",)):
        two = plan(LLAMA, "--bpw", "4.0", "--gpus", "24,24", "--cache-size", "16384", "--cache-mode", "Q4", *flags)
        assert two["fits"] and not two["changes"] and two["tensor_parallel"] == bool(flags)
        assert two["cache_bytes"] == (16384 + 64) * 80 * 8 * 128 * 2 * 4.5 / 8
        for device in two["devices"]:
            parts = ("weight", "cache", "scratch", "graph", "reserve", "free")
            assert sum(device[f"{part}_bytes"] for part in parts) == device["size_bytes"] == 24 * GB
            assert all(device[f"{part}_bytes"] > 0 for part in parts)


def test_mistral_7b_fits_12_gb_with_its_whole_context(plan, tmp_path):
    (tmp_path / "mistral").mkdir()
    shutil.copyfile(MISTRAL, tmp_path / "mistral/config.json")
    found = plan("mistral", "--bpw", "4.0", "--gpus", "12")
    assert (found["fits"], found["max_seq_len"], found["notes"]) == (True, 32768, [])
    assert list(found["largest_context"]) == ["FP16", "Q8", "Q6", "Q4"]
    assert sorted(found["largest_context"].values()) == list(found["largest_context"].values())
    assert not plan("mistral", "--bpw", "16", "--gpus", "12")["fits"]


def test_gpu_split_is_blamed_only_where_it_is_the_limit(plan):
    low, high = (plan(MISTRAL, "--bpw", "8", "--gpus", "6", "--gpu-split", size) for size in (4, 30))
    assert "gpu_split" in low["notes"][-1] and not high["fits"] and "gpu_split" not in str(high["notes"])


def test_the_reference_kernels_need_more_room(plan):
    fused, plain = (plan(MISTRAL, "--bpw", "4", "--gpus", "12", "--kernels", name) for name in ("auto", "reference"))
    assert plain["largest_context"]["Q4"] < fused["largest_context"]["Q4"]


def test_the_bars(text):
    fitting = text(MISTRAL, "--bpw", "4", "--gpus", "12,8", "--cache-size", "32768")
    first, second = re.findall(r"\[(.*)\]", fitting)
    assert re.fullmatch(r"#+=+\++%+:+\.+", first) and re.fullmatch(r":+\.+", second)
    assert len(first) / len(second) == pytest.approx(12 / 8, abs=0.05) and first.count("=") / len(
        first
    ) == pytest.approx(1 / 3, abs=0.02)
    assert "not used" in fitting and fitting.endswith("It fits.\n")
    over = text(MISTRAL, "--bpw", "4", "--gpus", "8", "--max-seq-len", "32768", "--cache-mode", "FP16")
    assert re.search(r"\][=+%:]+\n", over) and "too much" in over and "  - Set cache_mode to Q8.\n" in over


@pytest.mark.parametrize("folder", slow_but([EXL2, EXL3], EXL2), ids=["exl2", "exl3"])
def test_the_plan_is_the_one_that_loading_uses(plan, folder):
    flags = "--devices", "cpu,cpu", "--gpu-split", "0.06,0.06", "--cache-mode", "Q6", "--cache-size", "auto"
    found = plan(folder, *flags, "--max-seq-len", "256", "--chunk-size", "64", "--draft-mode", "disabled")
    options = LoadOptions(folder, 256, "auto", CacheMode(6, 6), 64, devices=("cpu", "cpu"), gpu_split=(0.06, 0.06))
    model = load_model(options)
    assert model.info.cache_size == found["cache_size"] > 4096
    expected = [device["weight_bytes"] + device["cache_bytes"] for device in found["devices"]]
    assert [held_bytes(segment) for segment in model.segments] == pytest.approx(expected, rel=0.03)


def test_it_reads_no_weights_and_follows_the_config(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda self, name, device="cpu": pytest.fail(f"{name} was read"))
    (tmp_path / "config.yml").write_text(f"model:\n  model_name: {EXL2}\n  cache_mode: 8,4\n  gpu_split: [1, 1, 1]\n")
    found = plan("--gpus", "8")
    assert found["cache_mode"] == "8,4" and "8,4" in found["largest_context"] and len(found["devices"]) == 1
    assert found["weight_bytes"] + found["host_bytes"] == pytest.approx(
        (EXL2 / "output.safetensors").stat().st_size, rel=0.03
    )


def test_a_repository_is_planned_from_the_first_bytes_of_its_files(plan, tmp_path, monkeypatch):
    with hub_with(EXL3) as hub:
        point_client_at(hub, tmp_path / "cache", monkeypatch)
        assert plan(f"{REPO}@4.0bpw", "--gpus", "8", "--bpw", "3")["fits"]
        assert hub.fetched == {("4.0bpw", "config.json")}
        remote = plan(f"{REPO}@4.0bpw", "--gpus", "8,4", "--tensor-parallel")
        assert all(span and int(span.split("-")[1]) < 200_000 for span in hub.ranges["model.safetensors"])
        with pytest.raises(KodkodError, match=r"branches are: 4\.0bpw"):
            plan(REPO)
    assert remote["devices"] == plan(EXL3, "--gpus", "8,4", "--tensor-parallel")["devices"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "No model is given"),
        ((LLAMA,), "add --bpw"),
        ((LLAMA.parent, "--bpw", "4"), "There is no .*config.json"),
        ((LLAMA, "--bpw", "12"), "from 1 to 8"),
        ((LLAMA, "--bpw", "nan"), "from 1 to 8"),
        ((EXL2, "--gpus", "24,0"), "each card's size in GB"),
        ((EXL2, "--gpus", "24576"), "each card's size in GB"),
        ((EXL2, "--gpus", "2x24"), "each card's size in GB"),
        ((EXL2, "--gpus", "24", "--gpu-split", "20,20"), "2 sizes, but only 1 GPU"),
        ((EXL2, "--gpus", "24", "--devices", "cuda:0,cpu", "--tensor-parallel"), "cannot mix"),
        ((EXL2, "--cache-size", "all"), "8192, auto, or -1"),
    ],
)
def test_bad_input(text, arguments, message):
    with pytest.raises(KodkodError, match=message):
        text(*arguments)


def test_a_card_that_is_smaller_than_its_reserve(text):
    assert "does not fit" in text(EXL2, "--gpus", "0.5,0.5", "--tensor-parallel") and "not used" in text(
        EXL2, "--gpus", "0.5,8"
    )


def test_an_unset_cache_grows_beside_a_draft_model_and_still_leaves_room(plan):
    draft = "--draft-model-dir", EXL2.parent, "--draft-model-name", EXL2.name
    found = plan(EXL2, "--gpus", "4", "--max-seq-len", 2**17, *draft)
    assert found["drafts"] == ["model"] and found["cache_size"] > 2**18
    assert 2 * GB <= found["devices"][0]["free_bytes"] < 2.05 * GB
