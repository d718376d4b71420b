"""One step in plain integers: all that the scheduler tells a runner."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

SNAPSHOT_SPACING = 512
"""The most tokens between the snapshots of recurrent state that are kept for an edit."""


class StateExtras(NamedTuple):
    """What a span does with recurrent state, beyond going from one slot to another."""

    applied: range = range(0)  # the records of a draft's accepted tokens, which its first slot still lacks
    recorded: range = range(0)  # a record for each token of its own draft
    stops: tuple[int, ...] = ()  # a prefill leaves snapshots on its way, after so many of its tokens


NO_EXTRAS = StateExtras()


@dataclass(slots=True)
class Span:
    """The consecutive positions that one sequence computes in a step."""

    batch_slot: int
    epoch: int
    start: int
    end: int
    tokens: list[int]  # empty if the one token is still on the device
    carried_row: int | None  # then its row among the tokens that the previous step sampled
    pages: "array[int]"  # the sequence's own table, not a copy: read it before the scheduler is called again
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last position's logits choose a token
    drafted: int = 0  # of `tokens`, the last so many are a draft. Each position is then a decode of its own
    window_pages: "array[int] | None" = None  # like `pages`, if window layers have their own
    states: tuple[int, ...] = ()  # slots of recurrent state: the one that it reads, then one or 0 for each result
    state_extras: StateExtras = NO_EXTRAS

    @property
    def sampled_rows(self) -> int:
        return self.drafted + 1 if self.samples else self.drafted


@dataclass(frozen=True)
class StepPlan:
    """The spans of one step. The first `decodes` have one token each, besides their drafts.

    The step's logits have the `sampled_rows` of each span in order, and then one for each scored position.
    """

    spans: list[Span]
    decodes: int
    short: bool = False  # its sequences take LongRoPE's short factors

    @property
    def decode_rows(self) -> int:
        return self.decodes + sum(span.drafted for span in self.spans)


def bucket_sizes(batch_slots: int) -> list[int]:
    """The decode batch sizes that get a graph, in rising order."""
    sizes = 1, 2, 4, 8, *range(16, 64, 8), *range(64, batch_slots, 32)
    return [*(size for size in sizes if size < batch_slots), batch_slots]
