"""Devices, budgets and the layer split, on made-up machines."""

import itertools
import random
from pathlib import Path

import pytest
import torch

from kodkod.engine.devices import budgets
from kodkod.engine.devices.budgets import choose_budgets, find_budgets
from kodkod.engine.devices.placement import Context, DeviceLoad, Footprint, balance, fill, usage
from kodkod.errors import KodkodError
from kodkod.protocol.types import LoadOptions
from kodkod.system.ram import available_ram
from kodkod.system.units import GB, MB

# Ten blocks of 100 MB, each with 1 MB a page; 50 MB at either end; no scratch. 1024 tokens are 17 pages.
PARTS = (Footprint(50 * MB), *[Footprint(100 * MB, page=MB)] * 10, Footprint(50 * MB))
CONTEXT = Context(1024, 1024)


def options(**settings):
    return LoadOptions(Path("model"), **settings)


def hosts(budgets, parts=PARTS):
    return [DeviceLoad(f"cuda:{index}", budget * MB, parts) for index, budget in enumerate(budgets)]


def test_devices_fill_in_order():
    assert fill(hosts([1270, 1000]), CONTEXT, False) == (range(12), range(12, 12))
    assert fill(hosts([1269, 1000]), CONTEXT, False) == (range(11), range(11, 12))
    assert fill(hosts([517, 40, 1000]), CONTEXT, False) == (range(4), range(4, 4), range(4, 12))
    assert fill(hosts([1269]), CONTEXT, False) is None


def test_balanced_devices_are_all_used_in_proportion():
    assert balance(hosts([9000, 9000]), CONTEXT, True) == (range(6), range(6, 12))
    assert balance(hosts([3000, 7000]), CONTEXT, True) == (range(4), range(4, 12))
    assert balance(hosts([90000, 200]), CONTEXT, True) == (range(10), range(10, 12))
    assert balance(hosts([30, 70]), CONTEXT, False) == (range(4), range(4, 12))  # a miss is spread too
    assert balance(hosts([0]), CONTEXT, False) == (range(12),)


def test_scratch_is_counted_once_and_a_tied_head_only_apart():
    block = Footprint(100, page=10, scratch=7, scratch_per_position=1)
    host = DeviceLoad("cuda:0", 0, (Footprint(50), block, block, Footprint(53, scratch=90, shared_with_first=50)), 2)
    context = Context(max_seq_len=64, cache_size=128)
    assert usage(host, range(4), context).total == 253 + 2 * 3 * 10 + 90 + 2 * 64
    assert usage(host, range(3), context).total == 250 + 2 * 3 * 10 + 71 + 2 * 64
    assert usage(host, range(3, 4), context).total == 53 + 90


def test_the_head_is_repacked_in_the_room_of_the_blocks():
    (host,) = hosts([0], (*PARTS[:-1], Footprint(50 * MB, loading_early=200 * MB)))
    assert [usage(host, range(first, 12), CONTEXT).scratch // MB for first in (9, 10, 11)] == [0, 83, 200]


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
        spans = fill(hosts(budgets, parts), CONTEXT, False)
        assert (spans is not None) == possible
        assert spans is None or (fits(spans) and list(itertools.chain(*spans)) == list(range(6)))
    assert outcomes == {False, True}


def chosen_budgets(gpus, **settings):
    """In MB, on a machine with 24 GB free on every device."""
    return [(name, size // MB) for name, size in choose_budgets(options(**settings), gpus, lambda name: 24 * GB)]


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {}, [("cpu", 24480)]),
        (2, {}, [("cuda:0", 24480), ("cuda:1", 24480)]),
        (2, {"gpu_split_auto": False}, [("cuda:0", 24480)]),
        (2, {"gpu_split_auto": False, "tensor_parallel": True}, [("cuda:0", 24480), ("cuda:1", 24480)]),
        (3, {"autosplit_reserve": (576, 0)}, [("cuda:0", 24000), ("cuda:1", 24576), ("cuda:2", 24576)]),
        (2, {"gpu_split": (20, 23.5)}, [("cuda:0", 20480), ("cuda:1", 24064)]),
        (3, {"gpu_split": (0, 8)}, [("cuda:1", 8192)]),
        (1, {"gpu_split": (8, 0)}, [("cuda:0", 8192)]),
        (2, {"devices": ("CUDA:1", "cuda"), "gpu_split": (1, 2)}, [("cuda:1", 1024), ("cuda:0", 2048)]),
        (2, {"devices": ("cpu", "cpu")}, [("cpu", 12192), ("cpu", 12192)]),
    ],
)
def test_budgets(caplog, gpus, settings, expected):
    assert chosen_budgets(gpus, **settings) == expected
    assert not caplog.records


def test_gpu_split_cannot_promise_more_than_is_free(caplog):
    assert chosen_budgets(0, devices=("cpu", "cpu"), gpu_split=(20, 20)) == [("cpu", 20480), ("cpu", 4096)]
    assert "only 4.00 GB" in caplog.text
    assert chosen_budgets(0, devices=("cpu", "cpu"), gpu_split=(12, 36), tensor_parallel=True) == [
        ("cpu", 6144),
        ("cpu", 18432),
    ]


def test_a_rank_asks_no_card_but_its_own(cards, monkeypatch):
    asked = []
    cards(*[(8, 6)] * 3)
    monkeypatch.setattr(budgets, "free_bytes", lambda name: asked.append(name) or 10 * GB)
    shared = options(gpu_split=(8, 0, 12), tensor_parallel=True)
    assert budgets.device_names(shared) == ["cuda:0", "cuda:2"] and not asked
    assert budgets.own_budget(shared, 1) == (10 * GB, 12 * GB) and asked == ["cuda:2"]


def test_gpu_split_is_ignored_without_a_gpu(caplog):
    assert chosen_budgets(0, gpu_split=(20, 24)) == [("cpu", 24480)]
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
        chosen_budgets(gpus, **settings)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "CUDA 13.0 or later")])
def test_a_driver_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, caplog, cuda, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(budgets, "_NVIDIA_DRIVER", (tmp_path / "driver",))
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


@pytest.fixture
def cards(monkeypatch):
    """Sets their capabilities, for a torch that starts at sm_75."""

    def install(*capabilities):
        monkeypatch.setattr(budgets, "gpu_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_120", "sm_75", "sm_90a", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: capabilities[int(name[-1])])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (8 * GB, 8 * GB))

    return install


def test_the_automatic_split_passes_over_a_card_that_torch_cannot_run(cards, caplog):
    cards((6, 1), (7, 5))
    assert [name for name, budget in find_budgets(options()) if budget] == ["cuda:1"]
    assert caplog.messages == ["cuda:0 is too old: it is sm_61, and this torch needs sm_75 or later. It is left out."]
    assert budgets.device_names(options()) == budgets.device_names(options(gpu_split=(0, 4))) == ["cuda:1"]


@pytest.mark.parametrize(
    "settings", [{"gpu_split_auto": False}, {"devices": ("cuda:0",)}, {"gpu_split": (4, 4)}, {"tensor_parallel": True}]
)
def test_an_old_card_that_would_be_used_is_refused(cards, settings):
    cards((6, 1), (8, 6))
    with pytest.raises(KodkodError, match=r"cuda:0 is too old.*CUDA_VISIBLE_DEVICES"):
        find_budgets(options(**settings))
