"""Which work on the cards' streams is sure to have run before which.

CUDA orders the work of a stream, work after a wait for an event behind what that event was recorded after, and all
later work behind what the host has waited for. Nothing else is ordered, as torch's streams do not join the default one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

Lane = tuple[int, int]
"""A card and a stream."""

Clock = dict[Lane, int]
"""For each lane, the `tick` before which its work has run."""

_ANYWHERE = 0, 2**64
_ticks = itertools.count(1)


@dataclass
class _Unfinished:
    """A lane's work that the host has not waited for."""

    touched: dict[tuple[int, int], int] = field(default_factory=dict)  # when each range of addresses last was
    clocks: list[tuple[int, Clock]] = field(default_factory=list)  # from when it follows what of the other lanes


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
        if not (unfinished.touched or unfinished.clocks):
            del _lanes[lane]


def beside(lane: Lane) -> list[tuple[int, int]]:
    """The addresses of the card's work that may run at the same time as the lane's next."""
    if not (others := [other for other in lanes_of(lane[0]) if other != lane]):
        return []
    clock = clock_at(lane, tick())
    return [span for other in others for span, when in _lanes[other].touched.items() if when > clock.get(other, 0)]


def add(lane: Lane, tensors: Sequence[Tensor]) -> bool:
    """Notes work on `tensors`, or on any memory if there are none. False if other work on them may run beside it.
    What a kernel only reads is not known, so two readers count too."""
    spans = [_span(tensor) for tensor in tensors if tensor.is_cuda and tensor.numel()] if tensors else [_ANYWHERE]
    if any(start < stop_here and start_here < stop for start, stop in beside(lane) for start_here, stop_here in spans):
        return False
    _lanes.setdefault(lane, _Unfinished()).touched.update(dict.fromkeys(spans, tick()))
    return True


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize
