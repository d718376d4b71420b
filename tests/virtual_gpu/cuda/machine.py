"""Puts the virtual cards into torch."""

import atexit
import json
import os
import sys
from functools import cache, partial
from typing import Any

import torch

from tests.virtual_gpu.cards import CARDS, CONTEXT_BYTES, HOLLOW, MB, Card, as_cuda_numbers_them, parse_cards
from tests.virtual_gpu.cuda import attention, graphs, native, nccl, operations, streams
from tests.virtual_gpu.cuda.graphs import index_of

_kept: list[Any] = []


@cache
def install() -> None:
    """Torch has no card until `plug`, or until it first asks for those in VIRTUAL_GPU."""
    native.call("install", not HOLLOW)
    if os.environ.get("VIRTUAL_GPU"):
        torch.version.cuda = "13.0"
    else:
        _start_driver()
    _patch_cuda()
    _register_operations()
    nccl.install()
    if path := os.environ.get("VIRTUAL_GPU_REPORT"):
        atexit.register(_append_report, path)
        leave = os._exit  # which is how kodkod's children end
        os._exit = lambda status: (_append_report(path), leave(status))


def plug(cards: list[Card]) -> None:
    """Replaces the cards, as between tests."""
    for index in range(len(CARDS)):
        streams.wait(index)
        native.call("empty_cache", index)
    CARDS[:] = cards
    native.call("set_count", len(cards))
    native.call("set_device", 0)
    for index, card in enumerate(cards):
        native.call("set_capacity", index, card.total_memory - CONTEXT_BYTES)
        native.call("set_stream", index, 0)
    torch.version.cuda = "13.0" if cards or os.environ.get("VIRTUAL_GPU") else None


@cache
def _start_driver() -> None:
    """As the real one, it reads the environment once, when it is first needed."""
    if text := os.environ.get("VIRTUAL_GPU"):
        plug(as_cuda_numbers_them(parse_cards(text)))


def report() -> dict[str, Any]:
    peak = native.PEAK_ALLOCATED, native.PEAK_RESERVED
    return {
        "command": sys.argv,
        "peak_allocated_and_reserved_mb": [[_statistic(n)(card) // MB for n in peak] for card in range(len(CARDS))],
        **{name: streams.counts[name] for name in ("operations", "launches", "variants", "replays", "collectives")},
        "uploads_and_those_beside_other_work": [streams.counts["uploads"], streams.counts["overlapping uploads"]],
        "attention": dict(attention.chosen),
        "waits": dict(streams.waits.most_common()),
    }


def _append_report(path: str) -> None:
    with open(path, "a") as file:
        print(json.dumps(report()), file=file)


def _register_operations() -> None:
    rest, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept.extend([rest, aten])
    rest.fallback(operations.run, "CUDA")
    own: dict[str, Any] = {
        "copy_": operations.copy,
        "scaled_dot_product_attention": attention.attend,
        "_scaled_dot_product_flash_attention": attention.flash,
        "_efficient_attention_forward": attention.efficient,
    }
    # These have a kernel for all devices, which would look for CUDA's code or libraries.
    for name in ("convolution", "convolution_backward", "native_layer_norm", "_trilinear"):
        own[name] = partial(operations.run, getattr(torch.ops.aten, name).default)
    for name, function in own.items():
        aten.impl(name, function, "CUDA")
    aten.impl("scaled_dot_product_attention", attention.attend, "AutogradCUDA")


def _count() -> int:
    _start_driver()
    return len(CARDS)


def _require_cards() -> None:
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")


def _properties(device: Any = None) -> Card:
    if not 0 <= (index := index_of(device)) < _count():
        raise AssertionError("Invalid device id")
    return CARDS[index]


def _statistic(which: int) -> Any:
    return lambda device=None: native.call("statistic", index_of(device), which)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    total = _properties(device).total_memory
    return _statistic(native.CAPACITY)(device) - _statistic(native.RESERVED)(device), total


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    if index >= _count():
        raise streams.CudaError("CUDA error: invalid device ordinal")
    before = index_of()
    native.call("set_device", index)
    return before


def _empty_cache() -> None:
    if streams.thread.recording is None:
        for card in range(len(CARDS)):
            streams.wait(card)  # as cudaFree does
            native.call("empty_cache", card)


def _set_sync_debug_mode(mode: int | str) -> None:
    streams.sync_debug_mode = mode if isinstance(mode, int) else ("default", "warn", "error").index(mode)


def _patch_cuda() -> None:
    def nothing(*_: object) -> None:
        pass

    # Torch's compiler refuses one function under two names.
    public: dict[str, Any] = {
        "_lazy_init": _require_cards,
        "init": lambda: _require_cards(),
        "manual_seed_all": lambda seed: None,
        "is_available": lambda: _count() > 0,
        "is_initialized": lambda: bool(CARDS),
        "device_count": _count,
        "current_device": lambda: index_of(),
        "set_device": lambda device: nothing(_exchange_device(index_of(device))),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"] * bool(_count()),
        "synchronize": lambda device=None: streams.wait(index_of(device)),
        "is_current_stream_capturing": lambda: streams.thread.recording is not None,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "empty_cache": _empty_cache,
        "mem_get_info": _free_and_total,
        "memory_allocated": _statistic(native.ALLOCATED),
        "memory_reserved": _statistic(native.RESERVED),
        "max_memory_allocated": _statistic(native.PEAK_ALLOCATED),
        "max_memory_reserved": _statistic(native.PEAK_RESERVED),
        "reset_peak_memory_stats": lambda device=None: nothing(native.call("reset_peaks", index_of(device))),
    }
    for name in ("Stream", "Event", "CUDAGraph", "current_stream", "set_stream", "graph_pool_handle"):
        public[name] = getattr(graphs, name)
    vars(torch.cuda).update(public)
    vars(torch._C).update(
        _cuda_getDevice=index_of,
        _cuda_clearCublasWorkspaces=lambda: None,
        _cuda_endAllocateToPool=graphs.end_allocating,
        _host_emptyCache=lambda: None,
    )
    vars(torch.backends.cuda).update(
        can_use_flash_attention=lambda p, debug=False: attention.suits_flash(
            p.query, p.key, p.value, p.attn_mask, p.is_causal, p.enable_gqa
        ),
        can_use_efficient_attention=lambda p, debug=False: attention.suits_efficient(
            p.query, p.key, p.value, p.attn_mask
        ),
    )
