"""The pages of sliding-window layers, of which a sequence holds only those that it can still see."""

from kodkod.engine.schedule.pages import BEHIND_WINDOW, DUMMY_PAGE, PagePool, Worth, window_reach
from kodkod.engine.schedule.sequence import Sequence
from kodkod.protocol.types import PAGE_SIZE, pages_for


class WindowPages:
    """Hands out window pages. One that is left behind becomes the dummy page, but stays in the index until evicted.

    Window layers are most of such a model, so the second tier takes only the windows where a next turn is likely to
    begin: at a prompt's end, where it leaves an earlier prompt, and at a reply's end.
    """

    def __init__(self, window: int, total: int, chunk_size: int) -> None:
        self.pool, self._window = PagePool(total), window
        self._room = max(total - pages_for(chunk_size), window_reach(window))
        assert total > self._room

    def admits(self, sequences: list[Sequence]) -> bool:
        """Whether these sequences could all generate, and leave pages for a chunk of a prompt."""
        reach = window_reach(self._window)
        return sum(min(pages_for(len(each.tokens)) + 1, reach) for each in sequences) <= self._room

    def grow(self, sequence: Sequence, end: int, spare: int = 0) -> int:
        """Take pages for the positions before `end`, as far as that leaves `spare` free. Returns how far they go."""
        pages = sequence.window_pages
        while len(pages) * PAGE_SIZE < end and self.pool.free > spare:
            pages.append(self.pool.allocate())
        return min(end, len(pages) * PAGE_SIZE)

    def settle(self, sequence: Sequence, filled: range, end: int) -> None:
        """Publish the pages `filled`, and release those that the window has left behind at position `end`."""
        for index in filled:
            self.pool.publish(sequence.window_pages[index], sequence.key(index), self._worth(sequence, index))
        while sequence.window_start < self._first_seen(end) - BEHIND_WINDOW:
            self.pool.release(sequence.window_pages[sequence.window_start])
            sequence.window_pages[sequence.window_start] = DUMMY_PAGE
            sequence.window_start += 1

    def holds(self, sequence: Sequence, computed: int) -> bool:
        """Whether the sequence's own pages are enough to go on from position `computed`."""
        return sequence.window_start <= self._first_seen(computed)

    def keep(self, sequence: Sequence, computed: int) -> None:
        pages = sequence.window_pages
        while len(pages) > pages_for(computed):
            if (page := pages.pop()) != DUMMY_PAGE:
                self.pool.release(page)
        sequence.window_start = min(sequence.window_start, len(pages))

    def leave(self, sequence: Sequence) -> None:
        """Mark the last window of a sequence that is about to give up its pages."""
        for page in sequence.window_pages[sequence.window_start :]:
            self.pool.appraise(self.pool.key_of(page), Worth.FULL)

    def needs(self, sequence: Sequence, count: int) -> list[bytes]:
        """The keys of the pages that it takes to go on after the first `count` pages."""
        return [sequence.key(index) for index in self._seen(count)]

    def resume(self, sequence: Sequence, count: int) -> None:
        """Hold what the sequence `needs`, and nothing else."""
        self.keep(sequence, 0)
        sequence.window_start = self._seen(count).start
        sequence.window_pages.extend([DUMMY_PAGE] * sequence.window_start)
        sequence.window_pages.extend(self.pool.hold(self.needs(sequence, count)))
        for index in self._seen(count):
            self.pool.appraise(sequence.key(index), self._worth(sequence, index))

    def _worth(self, sequence: Sequence, index: int) -> Worth:
        ends = sequence.branch, len(sequence.request.prompt) // PAGE_SIZE
        near = any(self._seen(end).start - BEHIND_WINDOW <= index < end for end in ends)
        return Worth.FULL if near else Worth.NONE

    def _seen(self, count: int) -> range:
        return range(self._first_seen(count * PAGE_SIZE), count)

    def _first_seen(self, position: int) -> int:
        return max(position - self._window + 1, 0) // PAGE_SIZE
