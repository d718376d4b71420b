"""The slots of recurrent state. A state cannot be shortened, so going back means going back to a snapshot."""

import itertools

from kodkod.engine.schedule.pages import PagePool, Worth
from kodkod.engine.schedule.plan import SNAPSHOT_SPACING, StateExtras
from kodkod.engine.schedule.records import RecordPool
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE
from kodkod.system.units import round_up

EMPTY = 0
"""Stands for the state before the first token, and for a result that is not kept."""


class StateSlots:
    """Hands out state slots. `Sequence.slots` has them by position: one, and more while a step is unsettled.

    A state is updated in place, except at the end of a page. There it stays behind as a *snapshot*, under that page's
    key, and the next token writes to another slot. So nothing is ever copied.

    A drafted token takes a slot only at the end of a page. Otherwise it leaves a record, so that a sequence's state may
    be its *base* in a slot and some records, which its next decode applies.

    If a second tier can keep them, a sequence leaves a snapshot every `SNAPSHOT_SPACING` tokens, for an edit to go back
    to. Without one they would only push the ends of other chats out of the few spare slots.
    """

    def __init__(self, total: int, records: int = 0) -> None:
        self.pool, self.records = PagePool(total), RecordPool(records)

    def stop(self, sequence: Sequence, end: int) -> int:
        """Where a span that could reach `end` should stop, to leave the snapshots that are likely to be wanted."""
        start, marks = sequence.computed, self._marks(sequence)
        if self._base(sequence, start) not in (start, None):
            return min(end, start + 1)  # only a decode applies records
        if end < len(sequence.tokens):
            marks += (end // PAGE_SIZE * PAGE_SIZE,)
        end = min([end, *(mark for mark in marks if mark > start)])
        if not (stops := self._stops(sequence, end)):
            return end
        if end - start < SNAPSHOT_SPACING:  # it may be replayed from a graph, which has no stops
            return stops[0]
        if (room := self.room(sequence)) > len(stops):
            return end
        # The step in flight is about to give slots back, and a whole chunk then is faster than part of one now.
        return start if len(sequence.slots) > 1 else stops[room - 1]

    def room(self, sequence: Sequence) -> int:
        """How many states the sequence's next span could leave."""
        return self.pool.free + self._in_place(sequence)

    def wanted(self, sequences: list[Sequence]) -> int:
        """The free slots that these sequences' next spans need."""
        return sum(not self._in_place(sequence) for sequence in sequences)

    def draft_end(self, sequence: Sequence, end: int, reserved: int) -> int:
        """How far a draft that could reach `end` can go, if so many free slots are left to others."""
        known, spare = len(sequence.tokens), max(self.room(sequence) - 1 - reserved, 0)
        unslotted = round_up(known + 1, PAGE_SIZE) + spare * PAGE_SIZE
        return min(known + len(self.records.find(max(end - known, 0))), unslotted - 1)

    def launch(self, sequence: Sequence, end: int, drafted: int) -> tuple[tuple[int, ...], StateExtras]:
        """`Span.states` and its extras, for the tokens up to `end` and a draft after them."""
        start, slots = sequence.computed, sequence.slots
        base = self._base(sequence, start)
        assert (base is None) == (start == 0)
        source, applied = (EMPTY, range(0)) if base is None else (slots[base], self.records.after(sequence, base))
        assert len(applied) == start - (base or 0)
        stops, recorded = self._stops(sequence, end), self.records.find(drafted) if drafted else range(0)
        results = [*stops, *range(end, end + drafted + 1)]
        kept = [position for position in results if position <= end or position % PAGE_SIZE == 0]
        if base is not None and self._in_place(sequence):
            slots[kept[0]] = slots.pop(base)
        for position in kept:
            slots[position] = slots.get(position) or self.pool.allocate()
        for first, last in itertools.pairwise([*kept[len(stops) :], end + drafted]):
            self.records.hold(sequence, first, recorded[first - end : last - end])
        extras = StateExtras(applied, recorded, tuple(stop - start for stop in stops))
        return (source, *(slots.get(position, EMPTY) for position in results)), extras

    def settle(self, sequence: Sequence, filled: range, end: int) -> None:
        """Publish the snapshots of the pages `filled`, and release the states that position `end` does not need."""
        slots, base = sequence.slots, self._base(sequence, end) or end
        for position in [position for position in slots if position <= filled.start * PAGE_SIZE and position < base]:
            self.pool.release(slots.pop(position))  # first, so that it can be demoted
        for position in sorted(slots):
            if position % PAGE_SIZE == 0 and position // PAGE_SIZE - 1 in filled:
                self._publish(sequence, position)
            if position < base:
                self.pool.release(slots.pop(position))
        self.records.keep(sequence, sequence.computed)
        self.records.end_turn()

    def holds(self, sequence: Sequence, computed: int) -> bool:
        return self._base(sequence, computed) is not None

    def keep(self, sequence: Sequence, computed: int) -> None:
        base = self._base(sequence, computed)
        for position in [position for position in sequence.slots if position != base]:
            self.pool.release(sequence.slots.pop(position))
        self.records.keep(sequence, computed)

    def resume(self, sequence: Sequence, count: int) -> None:
        """Hold the snapshot after the first `count` pages, and nothing else."""
        self.keep(sequence, 0)
        if count:
            sequence.slots[count * PAGE_SIZE] = self.pool.share_key(key := sequence.key(count - 1))
            if sequence.batch_slot is None:  # a short turn leaves no snapshots of its own before its end
                self.pool.appraise(key, Worth.SOME)

    def _base(self, sequence: Sequence, position: int) -> int | None:
        """The position of the slot from which, with its records, the sequence has the state at `position`."""
        if position in sequence.slots:
            return position
        return next((at for at in sequence.slots if 0 < position - at <= len(self.records.after(sequence, at))), None)

    def _in_place(self, sequence: Sequence) -> bool:
        base = self._base(sequence, sequence.computed) or 0
        return base % PAGE_SIZE > 0 and sequence.computed != sequence.firm

    def _marks(self, sequence: Sequence) -> tuple[int, ...]:
        """Where a snapshot pays: where the prompt leaves an earlier one, and where a next turn or a retry would."""
        return sequence.branch * PAGE_SIZE, (len(sequence.request.prompt) - 1) // PAGE_SIZE * PAGE_SIZE

    def _is_spacing(self, sequence: Sequence) -> bool:
        return self.pool.backing is not None and sequence.firm is None

    def _stops(self, sequence: Sequence, end: int) -> range:
        """The positions before `end` at which the next span should leave snapshots for edits."""
        stops = range(round_up(sequence.computed + 1, SNAPSHOT_SPACING), end, SNAPSHOT_SPACING)
        if not stops or not self._is_spacing(sequence):
            return range(0)
        is_short_turn = end <= self._marks(sequence)[1] <= (sequence.cached_tokens or 0) + SNAPSHOT_SPACING
        return range(0) if is_short_turn else stops

    def _publish(self, sequence: Sequence, position: int) -> None:
        """Of the snapshots that a sequence leaves in passing, only the latest competes with the others."""
        key, spaced = sequence.key(position // PAGE_SIZE - 1), (position - 1) // SNAPSHOT_SPACING * SNAPSHOT_SPACING
        marked, spacing = position in self._marks(sequence), self._is_spacing(sequence)
        worth = Worth.FULL if marked else Worth.SOME if spacing and position % SNAPSHOT_SPACING == 0 else Worth.NONE
        self.pool.publish(sequence.slots[position], key, worth)
        was_spaced = spacing and spaced > 0 and sequence.passed == sequence.key(spaced // PAGE_SIZE - 1)
        if sequence.passed is not None and not was_spaced:
            self.pool.demote(sequence.passed)
        sequence.passed = None if marked else key
