"""Devices, budgets and the layer split, on made-up machines."""

import itertools
import random
from pathlib import Path

import pytest
import torch

from kodkod.engine import devices
from kodkod.engine.devices import choose_budgets, find_budgets
from kodkod.engine.placement import GB, MB, Context, Footprint, Host, place, usage
from kodkod.engine.ram import available_ram
from kodkod.engine.types import CacheMode, LoadOptions
from kodkod.errors import KodkodError

# Ten blocks of 100 MB, each with 1 MB a page; 50 MB at either end; no scratch. 1024 tokens are 17 pages.
PARTS = (Footprint(50 * MB), *[Footprint(100 * MB, page=MB)] * 10, Footprint(50 * MB))


def options(**settings):
    return LoadOptions(Path("model"), **settings)


def plan(budgets, parts=PARTS, own_length=1024, **settings):
    hosts = [Host(f"cuda:{index}", budget * MB, parts, 0) for index, budget in enumerate(budgets)]
    return place(hosts, options(**settings), own_length)


def test_devices_fill_in_order(caplog):
    assert plan([1270, 1000]).spans == (range(12), range(12, 12))
    assert plan([1269, 1000]).spans == (range(11), range(11, 12))
    assert plan([517, 40, 1000]).spans == (range(4), range(4, 4), range(4, 12))
    assert not caplog.records


def test_named_devices_are_all_used_in_proportion():
    assert plan([9000, 9000], devices=("a", "b")).spans == (range(6), range(6, 12))
    assert plan([3000, 7000], devices=("a", "b")).spans == (range(4), range(4, 12))
    assert plan([90000, 200], devices=("a", "b")).spans == (range(10), range(10, 12))


def test_gpu_split_fills_named_devices_in_order():
    assert plan([9000, 9000], devices=("a", "b"), gpu_split=(9, 9)).spans == (range(12), range(12, 12))


def test_scratch_is_counted_once_and_a_tied_head_only_apart():
    block = Footprint(100, page=10, scratch=7, scratch_per_position=1)
    host = Host("cuda:0", 0, (Footprint(50), block, block, Footprint(53, scratch=90, shared_with_first=50)), 2)
    context = Context(max_seq_len=64, cache_size=128)
    assert usage(host, range(4), context).total == 253 + 2 * 3 * 10 + 90 + 2 * 64
    assert usage(host, range(3), context).total == 250 + 2 * 3 * 10 + 71 + 2 * 64
    assert usage(host, range(3, 4), context).total == 53 + 90


def test_a_split_is_found_whenever_one_exists():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(200):
        parts = tuple(Footprint(rng.randint(1, 9) * MB, scratch=rng.randint(0, 5) * MB) for _ in range(6))
        budgets = [rng.randint(1, 25) for _ in range(3)]

        def fits(spans, parts=parts, budgets=budgets):
            held = [[parts[index] for index in span] for span in spans]
            needs = [sum(p.weights for p in some) + max((p.scratch for p in some), default=0) for some in held]
            return all(need <= budget * MB for need, budget in zip(needs, budgets, strict=True))

        cuts = itertools.combinations_with_replacement(range(7), 2)
        possible = any(fits([range(a), range(a, b), range(b, 6)]) for a, b in cuts)
        outcomes.add(possible)
        if possible:
            spans = plan(budgets, parts).spans
            assert fits(spans) and list(itertools.chain(*spans)) == list(range(6))
        else:
            with pytest.raises(KodkodError, match="No context fits"):
                plan(budgets, parts)
    assert outcomes == {False, True}


def test_an_unset_context_shrinks_with_a_warning(caplog):
    assert plan([1209]).context == Context(576, 576)  # 109 MB hold ten pages, one of them the dummy
    assert "cut to 576" in caplog.text and "Q4" in caplog.text


def test_a_set_context_is_refused_with_what_fits():
    with pytest.raises(KodkodError) as caught:
        plan([1209], max_seq_len=1024)
    for figure in ("1.24 GB", "1.07 GB of weights", "170.0 MB for 1024 tokens", "1.18 GB on cuda:0", "to 576", "Q4"):
        assert figure in str(caught.value)
    with pytest.raises(KodkodError, match=r"Lower cache_size to 576 or less\.$"):
        plan([1209], max_seq_len=256, cache_size=1024, cache_mode=CacheMode(4, 4))


def test_a_useless_context_is_not_chosen_unasked():
    with pytest.raises(KodkodError, match="to 64 or less"):
        plan([1120])


@pytest.mark.parametrize(
    ("settings", "expected", "warning"),
    [
        ({}, Context(1024, 1024), None),
        ({"max_seq_len": 100}, Context(100, 128), None),
        ({"cache_size": 4096}, Context(1024, 4096), None),
        ({"cache_size": 500}, Context(512, 512), None),
        ({"max_seq_len": 1000, "cache_size": 512}, Context(512, 512), "cut from 1000"),
        ({"max_seq_len": 2048}, Context(2048, 2048), "made for 1024"),
    ],
)
def test_context_and_cache_sizes(caplog, settings, expected, warning):
    assert plan([9000], **settings).context == expected
    assert warning in caplog.text if warning else not caplog.records


def budgets(gpus, **settings):
    """In MB, on a machine with 24 GB free on every device."""
    return [(name, size // MB) for name, size in choose_budgets(options(**settings), gpus, lambda name: 24 * GB)]


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, [("cpu", 24480)]),
        (2, {}, [("cuda:0", 24480), ("cuda:1", 24480)]),
        (2, {"gpu_split_auto": False}, [("cuda:0", 24480)]),
        (3, {"autosplit_reserve": (576, 0)}, [("cuda:0", 24000), ("cuda:1", 24576), ("cuda:2", 24576)]),
        (2, {"gpu_split": (20, 23.5)}, [("cuda:0", 20480), ("cuda:1", 24064)]),
        (3, {"gpu_split": (0, 8)}, [("cuda:1", 8192)]),
        (1, {"gpu_split": (8, 0)}, [("cuda:0", 8192)]),
        (2, {"devices": ("CUDA:1", "cuda"), "gpu_split": (1, 2)}, [("cuda:1", 1024), ("cuda:0", 2048)]),
        (2, {"devices": ("cpu", "cpu")}, [("cpu", 12192), ("cpu", 12192)]),
    ],
)
def test_budgets(caplog, gpus, settings, expected):
    assert budgets(gpus, **settings) == expected
    assert not caplog.records


def test_gpu_split_cannot_promise_more_than_is_free(caplog):
    assert budgets(0, devices=("cpu", "cpu"), gpu_split=(20, 20)) == [("cpu", 20480), ("cpu", 4096)]
    assert "only 4.00 GB" in caplog.text


def test_gpu_split_is_ignored_without_a_gpu(caplog):
    assert budgets(0, gpu_split=(20, 24)) == [("cpu", 24480)]
    assert "gpu_split is ignored" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        (1, {"gpu_split": (20, 24)}, "2 sizes, but only 1 GPU"),
        (2, {"devices": ("cuda:0",), "gpu_split": (20, 24)}, "2 sizes, but devices names 1"),
        (2, {"gpu_split": (0, 0)}, "every device 0 GB"),
        (2, {"gpu_split": (-1, 4)}, "gpu_split is .* 0 or more"),
        (2, {"autosplit_reserve": (float("nan"),)}, "autosplit_reserve is"),
        (2, {"devices": ("cuda:2",)}, "no device cuda:2"),
        (0, {"devices": ("cuda:0",)}, "cuda:0 cannot be used"),
        (2, {"devices": ("gpu0",)}, "not a device"),
    ],
)
def test_settings_that_do_not_match_the_machine(gpus, settings, message):
    with pytest.raises(KodkodError, match=message):
        budgets(gpus, **settings)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "CUDA 13.0 or later")])
def test_a_driver_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, caplog, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", (tmp_path / "driver",))
    find_budgets(options())
    assert not caplog.records
    (tmp_path / "driver").touch()
    assert [name for name, _ in find_budgets(options())] == ["cpu"]
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192000),
        (
            {
                "proc/self/cgroup": "0::/pod/app\n",
                "sys/fs/cgroup/pod/app/memory.max": "max\n",
                "sys/fs/cgroup/pod/app/memory.current": "100\n",
                "sys/fs/cgroup/pod/memory.max": "5000\n",
                "sys/fs/cgroup/pod/memory.current": "4000\n",
                "sys/fs/cgroup/pod/memory.stat": "anon 3500\nactive_file 200\ninactive_file 300\n",
            },
            1500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
            },
            4000,
        ),
    ],
    ids=["no limit", "cgroup v2, on a parent", "cgroup v1"],
)
def test_available_ram(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 16000 kB\nMemAvailable: 8000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_ram(tmp_path) == expected
