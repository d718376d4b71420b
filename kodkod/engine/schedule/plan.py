"""One step in plain integers: all that the scheduler tells a runner."""

from array import array
from dataclasses import dataclass


@dataclass(slots=True)
class Span:
    """The consecutive positions that one sequence computes in a step."""

    seat: int
    epoch: int
    start: int
    end: int
    tokens: list[int]  # empty if the one token is still on the device
    carried_row: int | None  # then its row among the tokens that the previous step sampled
    pages: "array[int]"  # the sequence's own table, not a copy: read it before the scheduler is called again
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last position's logits choose a token


@dataclass(frozen=True)
class Plan:
    """The first `decodes` spans have one token each.

    The step's logits have a row for each span that samples, in order, and then one for each scored position.
    """

    spans: list[Span]
    decodes: int


def bucket_sizes(seats: int) -> list[int]:
    """The decode batch sizes that get a graph, in rising order."""
    return [size for size in (1, 2, 4, 8, *range(16, 64, 8), *range(64, seats, 32)) if size < seats] + [seats]
