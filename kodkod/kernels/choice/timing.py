"""Timing one run of some work on a GPU, and telling a gain from noise."""

import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kodkod.kernels.choice.results import STANDARD
from kodkod.kernels.ops.recording.graph_break import Work
from kodkod.system.units import MB

_LEAST_GAIN = 0.02
# Twice the L2 cache would empty it. Reading more keeps the card busy until the host has launched the work.
_FLUSH_CACHES, _MOST_FLUSH = 40, 256 * MB


def flush_buffer(device: torch.device) -> Tensor:
    """Memory whose reading evicts all else from the L2 cache. Writing it would leave the work lines to write back."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    size = min(_FLUSH_CACHES * cache, _MOST_FLUSH, torch.cuda.mem_get_info(device)[0] // 2)
    return torch.zeros(max(size, 2 * cache) // 4, device=device)


def cold_seconds(replay: Work, flush: Tensor) -> float:
    """The card's time for a graph whose weights are not in its cache."""
    start, end = _event(), _event()
    stream = torch.cuda.current_stream(flush.device)
    flush.sum()
    start.record(stream)
    replay()
    end.record(stream)
    return _between(start, end)


def wall_seconds(work: Work, device: torch.device) -> float:
    """The time from an idle card until it has finished `work`, with the host's part. The card's clock is read."""
    start, end = _event(), _event()
    stream = torch.cuda.current_stream(device)
    torch.cuda.synchronize(device)
    start.record(stream)
    start.synchronize()
    work()
    torch.cuda.synchronize(device)  # the work may have used other streams
    end.record(stream)
    return _between(start, end)


def clear_winner(samples: Mapping[str, Sequence[float]]) -> str:
    """The fastest candidate of those whose median is below the standard's by more than noise, or else `STANDARD`."""
    medians = {name: statistics.median(times) for name, times in samples.items()}
    standard = medians[STANDARD]
    noise = max(_LEAST_GAIN * standard, _spread(samples[STANDARD]))
    clear = [name for name, times in samples.items() if standard - medians[name] > max(noise, _spread(times))]
    return min(clear, key=medians.__getitem__, default=STANDARD)


def _spread(times: Sequence[float]) -> float:
    """The interquartile range. Of three times, that is their whole range."""
    low, _, high = statistics.quantiles(times, n=4)
    return high - low


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
