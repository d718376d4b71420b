"""The slots of recurrent state. A state cannot be shortened, so going back means going back to a snapshot."""

from kodkod.engine.schedule.pages import PagePool
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE

EMPTY = 0
"""Stands for the state before the first token."""


class StateSlots:
    """Hands out state slots. `Sequence.slots` has them by position: one, and more while a step is unsettled.

    A state is updated in place, except at the end of a page. There it stays behind as a *snapshot*, under that page's
    key, and the next token writes to another slot. So nothing is ever copied.
    """

    def __init__(self, total: int) -> None:
        self.pool = PagePool(total)

    def stop(self, sequence: Sequence, end: int) -> int:
        """Where a span that could reach `end` should stop, to leave a snapshot that is likely to be wanted."""
        start, marks = sequence.computed, self._marks(sequence)
        if end < len(sequence.tokens):
            marks += (end // PAGE_SIZE * PAGE_SIZE,)
        return min([end, *(mark for mark in marks if mark > start)])

    def room(self, sequence: Sequence) -> int:
        """How many states the sequence's next span could leave."""
        return self.pool.free + _in_place(sequence)

    def wanted(self, sequences: list[Sequence]) -> int:
        """The free slots that these sequences' next spans need."""
        return sum(not _in_place(sequence) for sequence in sequences)

    def launch(self, sequence: Sequence, ends: range) -> tuple[int, ...]:
        """The slot that a span starts from, and then one for its state at each of `ends`."""
        start, slots = sequence.computed, sequence.slots
        source = slots.get(start, EMPTY)
        assert (source == EMPTY) == (start == 0)
        for end in ends:
            slots[end] = slots.pop(start) if end == ends[0] and _in_place(sequence) else self.pool.allocate()
        return source, *(slots[end] for end in ends)

    def settle(self, sequence: Sequence, filled: range, end: int) -> None:
        """Publish the snapshots of the pages `filled`, and release the states before position `end`."""
        for position in [position for position in sequence.slots if position <= filled.start * PAGE_SIZE < end]:
            self.pool.release(sequence.slots.pop(position))  # first, so that it can be demoted
        for position in sorted(sequence.slots):
            if position % PAGE_SIZE == 0 and position // PAGE_SIZE - 1 in filled:
                self._publish(sequence, position)
            if position < end:
                self.pool.release(sequence.slots.pop(position))

    def holds(self, sequence: Sequence, computed: int) -> bool:
        return computed in sequence.slots

    def keep(self, sequence: Sequence, computed: int) -> None:
        for position in [position for position in sequence.slots if position != computed]:
            self.pool.release(sequence.slots.pop(position))

    def finds(self, sequence: Sequence, count: int) -> bool:
        """Whether there is a snapshot after the first `count` pages."""
        return self.pool.find(sequence.key(count - 1)) is not None

    def resume(self, sequence: Sequence, count: int) -> None:
        """Hold what `finds` found, and nothing else."""
        self.keep(sequence, 0)
        if count:
            sequence.slots[count * PAGE_SIZE] = self.pool.share_key(sequence.key(count - 1))

    def _marks(self, sequence: Sequence) -> tuple[int, ...]:
        """Where a snapshot pays: where the prompt leaves an earlier one, and where a next turn or a retry would."""
        return sequence.branch * PAGE_SIZE, (len(sequence.request.prompt) - 1) // PAGE_SIZE * PAGE_SIZE

    def _publish(self, sequence: Sequence, position: int) -> None:
        """Of the snapshots that a sequence leaves in passing, only the latest competes with the marked ones."""
        key = sequence.key(position // PAGE_SIZE - 1)
        self.pool.publish(sequence.slots[position], key)
        if sequence.passed is not None:
            self.pool.demote(sequence.passed)
        sequence.passed = None if position in self._marks(sequence) else key


def _in_place(sequence: Sequence) -> bool:
    return sequence.computed % PAGE_SIZE > 0 and sequence.computed != sequence.firm
