"""Which work on the cards' streams is sure to have run before which.

CUDA orders the work of a stream, work after a wait for an event behind what that event was recorded after, and all
later work behind what the host has waited for. Nothing else is ordered, as torch's streams do not join the default one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

Lane = tuple[int, int]
"""A card and a stream."""

Span = tuple[int, int]
"""A range of addresses."""

Clock = dict[Lane, int]
"""For each lane, the `tick` before which its work has run."""

_ANYWHERE = 0, 2**64
_ticks = itertools.count(1)


@dataclass
class _Unfinished:
    """A lane's work that the host has not waited for."""

    touched: dict[tuple[int, int], int] = field(default_factory=dict)  # when each range of addresses last was
    clocks: list[tuple[int, Clock]] = field(default_factory=list)  # from when it follows what of the other lanes
    changed: list[tuple[int, np.ndarray]] = field(default_factory=list)  # addresses, where `paging.py` knows them


_lanes: dict[Lane, _Unfinished] = {}


def tick() -> int:
    return next(_ticks)


def lanes_of(card: int) -> list[Lane]:
    return [lane for lane in _lanes if lane[0] == card]


def clock_at(lane: Lane, until: int) -> Clock:
    """What has run once the lane's work before `until` has."""
    clocks = _lanes[lane].clocks if lane in _lanes else []
    return next((clock for since, clock in reversed(clocks) if since < until), {}) | {lane: until}


def follow(lane: Lane, other: Lane, until: int) -> None:
    """Puts the lane's later work behind the other's work before `until`."""
    now = tick()
    own, theirs = clock_at(lane, now), clock_at(other, until)
    joined = {each: max(own.get(each, 0), theirs.get(each, 0)) for each in own | theirs}
    _lanes.setdefault(lane, _Unfinished()).clocks.append((now, joined))


def finish(lane: Lane, until: int) -> None:
    if (unfinished := _lanes.get(lane)) is not None:
        unfinished.touched = {span: when for span, when in unfinished.touched.items() if when > until}
        unfinished.clocks = [each for each in unfinished.clocks if each[0] > until]
        unfinished.changed = [each for each in unfinished.changed if each[0] > until]
        if not (unfinished.touched or unfinished.clocks or unfinished.changed):
            del _lanes[lane]


def beside(lane: Lane) -> list[tuple[int, int]]:
    """The addresses of the card's work that may run at the same time as the lane's next."""
    if not (others := [other for other in lanes_of(lane[0]) if other != lane]):
        return []
    clock = clock_at(lane, tick())
    return [span for other in others for span, when in _lanes[other].touched.items() if when > clock.get(other, 0)]


def spans_of(tensors: Sequence[Tensor]) -> list[Span]:
    """The addresses of work on `tensors`, or on any memory if there are none."""
    return [_span(tensor) for tensor in tensors if tensor.is_cuda and tensor.numel()] if tensors else [_ANYWHERE]


def add(lane: Lane, spans: Sequence[Span]) -> bool:
    """Notes work on these addresses. False if other work on them may run beside it.
    What a kernel only reads is not known, so two readers count too."""
    if any(start < stop_here and start_here < stop for start, stop in beside(lane) for start_here, stop_here in spans):
        return False
    if any(_meet(addresses, spans) for addresses in _changed_beside(lane)):
        return False
    _lanes.setdefault(lane, _Unfinished()).touched.update(dict.fromkeys(spans, tick()))
    return True


def add_changes(lane: Lane, addresses: np.ndarray) -> bool:
    """Like `add`, for work that is known to have changed just these bytes."""
    if _meet(addresses, beside(lane)) or any(np.isin(addresses, other).any() for other in _changed_beside(lane)):
        return False
    _lanes.setdefault(lane, _Unfinished()).changed.append((tick(), addresses))
    return True


def forget(span: Span) -> None:
    for unfinished in _lanes.values():
        unfinished.touched.pop(span, None)


def _changed_beside(lane: Lane) -> list[np.ndarray]:
    if not (others := [other for other in lanes_of(lane[0]) if other != lane and _lanes[other].changed]):
        return []
    clock = clock_at(lane, tick())
    return [addresses for other in others for when, addresses in _lanes[other].changed if when > clock.get(other, 0)]


def _meet(addresses: np.ndarray, spans: Sequence[Span]) -> bool:
    """`addresses` are sorted, and not empty."""
    first, last = int(addresses[0]), int(addresses[-1])
    near = [(max(start, first), min(stop, last + 1)) for start, stop in spans if start <= last and first < stop]
    return any(len(set(addresses.searchsorted(span))) > 1 for span in near)


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
