"""One progress bar for the several kinds of work in a load."""

import contextlib
from collections.abc import Iterator

from kodkod.system.progress import Progress, no_progress


class Tally:
    """Adds up the counts of each kind of work. More may turn up at any time, so only `tallying` reports completion."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._counts: dict[str, tuple[int, int]] = {}  # done and total

    @property
    def total(self) -> int:
        return sum(total for _, total in self._counts.values())

    def of(self, kind: str) -> Progress:
        def count(done: int, total: int) -> None:
            self._counts[kind] = done, total
            if (done := sum(done for done, _ in self._counts.values())) < self.total:
                self._progress(done, self.total)

        return count


@contextlib.contextmanager
def tallying(progress: Progress | None) -> Iterator[Tally]:
    report = progress or no_progress
    yield (tally := Tally(report))
    report(tally.total, tally.total)
