"""How much of a cached prefix a sequence can go on from, which window and recurrent layers may shorten."""

import itertools
from collections.abc import Callable, Iterator

from kodkod.engine.schedule.pages import PagePool
from kodkod.engine.schedule.sequence import Sequence
from kodkod.engine.schedule.states import StateSlots
from kodkod.engine.schedule.windows import WindowPages


class Prefixes:
    """Searches the pools, and changes nothing. Prefixes are counted in pages."""

    def __init__(self, pool: PagePool, windows: WindowPages | None, states: StateSlots | None) -> None:
        self._pool, self._windows, self._states = pool, windows, states

    def longest(self, sequence: Sequence, most: int) -> int:
        """The longest prefix after which window and recurrent layers find what they need, in either tier."""
        return _last(most, lambda count: self._found(sequence, count))

    def fits(self, sequence: Sequence, count: int) -> bool:
        """Whether their pools have room now for what they would take from the second tier."""
        return all(pool.cost(keys) <= pool.free for pool, keys in self._needs(sequence, count))

    def within_reach(self, sequence: Sequence, most: int) -> int:
        """The `longest` that also `fits`."""
        return _last(most, lambda count: self._found(sequence, count) and self.fits(sequence, count))

    def in_first_tier(self, sequence: Sequence, most: int) -> int:
        """The longest prefix that needs nothing of the second tier."""
        pages = sum(1 for _ in itertools.takewhile(self._pool.find, map(sequence.key, range(most))))
        return _last(pages, lambda count: all(all(map(pool.find, keys)) for pool, keys in self._needs(sequence, count)))

    def _found(self, sequence: Sequence, count: int) -> bool:
        return all(all(map(pool.has, keys)) for pool, keys in self._needs(sequence, count))

    def _needs(self, sequence: Sequence, count: int) -> Iterator[tuple[PagePool, list[bytes]]]:
        if self._states is not None and count:
            yield self._states.pool, [sequence.key(count - 1)]
        if self._windows is not None:
            yield self._windows.pool, self._windows.needs(sequence, count)


def _last(most: int, holds: Callable[[int], bool]) -> int:
    return next(filter(holds, range(most, 0, -1)), 0)
