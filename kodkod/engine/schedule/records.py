"""The records of drafted tokens, which recurrent layers keep until the accepted ones are applied to a state."""

from kodkod.engine.schedule.sequence import Sequence


class RecordPool:
    """Hands out runs of consecutive records, each to follow a sequence's state at some position.

    A step reads the records of the step before while it writes its own, so steps take turns over the pool's halves.
    Any draft that fits a half then finds room, unless a sequence has sat out a step with its records.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._halves = range(total // 2), range(total // 2, total)  # the one whose turn it is comes first
        self._taken = False  # in this turn
        self._held: dict[Sequence, dict[int, range]] = {}

    @property
    def free(self) -> int:
        return self.total - sum(len(run) for runs in self._held.values() for run in runs.values())

    def after(self, sequence: Sequence, position: int) -> range:
        """The records of the tokens that follow the sequence's state at `position`."""
        return self._held[sequence].get(position, range(0)) if sequence in self._held else range(0)

    def find(self, count: int) -> range:
        """So many free records, or as many as lie together."""
        held = [run for runs in self._held.values() for run in runs.values()]
        gaps = []
        for half in self._halves:
            start = half.start
            for first, stop in [*sorted((run.start, run.stop) for run in held if run.start in half), (half.stop,) * 2]:
                gaps.append(range(start, first)[:count])
                start = stop
        return max(gaps, key=len)

    def hold(self, sequence: Sequence, position: int, run: range) -> None:
        if run:
            self._held.setdefault(sequence, {})[position] = run
            self._taken = True
            if run.start not in self._halves[0]:
                self._halves = self._halves[1], self._halves[0]

    def end_turn(self) -> None:
        if self._taken:
            self._halves, self._taken = (self._halves[1], self._halves[0]), False

    def keep(self, sequence: Sequence, end: int) -> None:
        """Release the records that follow none of the sequence's states, and those past position `end`."""
        if runs := self._held.pop(sequence, None):
            kept = {at: run[: end - at] for at, run in runs.items() if at in sequence.slots and at < end}
            if kept:
                self._held[sequence] = kept
