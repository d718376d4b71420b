"""Timing work on a device, and what the device itself can do."""

import importlib.metadata
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from kodkod.commands.bench.report import Machine
from kodkod.kernels.ops.recording.capture import CudaRecorder
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.system.units import GB, MB, counted

Clock = Callable[[], float]

_SAMPLE_SECONDS = 0.01  # long beside a launch and a sync
_SAMPLES = 5
_ENOUGH_SECONDS = 0.3  # slow work gets fewer samples
_CPU_CACHE = 32 * MB  # a guess at the last level


def device_clock(devices: Sequence[torch.device]) -> Clock:
    """A clock that is read once the devices have finished all that was launched."""

    def clock() -> float:
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return time.perf_counter()

    return clock


def repeated_seconds(work: Work, clock: Clock, *, quick: bool) -> float:
    """The median time of one call of `work` in a run of calls."""

    def sample(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            work()
        return clock() - start

    warm_up = sample(1)
    if quick:
        return warm_up
    calls = max(1, round(_SAMPLE_SECONDS / max(sample(1), 1e-6)))
    samples: list[float] = []
    while len(samples) < _SAMPLES and sum(samples) < _ENOUGH_SECONDS:
        samples.append(sample(calls))
    return statistics.median(samples) / calls


def graph_seconds(work: Work, device: torch.device, *, quick: bool) -> float:
    """The time of one call of `work`. On a GPU it is replayed as a graph, so that launches do not count."""
    if device.type == "cuda":
        work = CudaRecorder(device).capture(work)
    return repeated_seconds(work, device_clock([device]), quick=quick)


def last_cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size) if device.type == "cuda" else _CPU_CACHE


def copy_bandwidth(device: torch.device, *, quick: bool) -> float:
    """Bytes read plus bytes written in a second, by a copy far larger than the caches."""
    size = min(GB, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else 8 * _CPU_CACHE
    source = torch.rand((MB if quick else size) // 4, device=device)
    target = source.clone()

    def copy() -> None:
        target.copy_(source)

    return 2 * source.nbytes / repeated_seconds(copy, device_clock([device]), quick=quick)


def tensor_rate(device: torch.device, *, quick: bool) -> float | None:
    """Operations in a second, two for each multiply-add, by a large FP16 product of cuBLAS's. None without a GPU."""
    if device.type != "cuda":
        return None
    rows, side = (64, 128) if quick else (4096, 8192)
    x, weight = (torch.randn(count, side, dtype=torch.float16, device=device) for count in (rows, side))
    out = torch.empty_like(x)

    def multiply() -> None:
        torch.mm(x, weight.T, out=out)

    return 2 * rows * side * side / repeated_seconds(multiply, device_clock([device]), quick=quick)


def peak_bytes(devices: Sequence[torch.device]) -> int:
    """The most that torch has held on the GPUs, or without one, this process's largest resident size."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        return sum(torch.cuda.max_memory_reserved(device) for device in gpus)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_machine(
    devices: Sequence[torch.device], bandwidth: float | None = None, flops: float | None = None
) -> Machine:
    try:
        triton = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        triton = None
    names = [device_name(device) for device in devices]
    versions = platform.python_version(), str(torch.__version__), triton, torch.version.cuda
    return Machine(names, *versions, bandwidth, flops)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"CPU ({model or platform.machine()}, {counted(torch.get_num_threads(), 'thread')})"
