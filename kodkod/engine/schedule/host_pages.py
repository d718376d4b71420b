"""The index of the second tier: what system memory keeps of evicted pages, and the copies that this calls for.

Copies are numbered from 1 and run in that order, beside the steps. One starts after all steps that were launched before
it was handed over, and a step starts after the copies up to `HostPages.awaited`.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from kodkod.engine.schedule.pages import Worth

_BARE_ENTRY = 1024
"""The index's own bytes for a page without contents, as where all layers have a window. Prefixes need its key."""


class PageKind(IntEnum):
    PAGE = 0
    WINDOW_PAGE = 1
    SNAPSHOT = 2


class CopyAction(IntEnum):
    SAVE = 0
    LOAD = 1
    DROP = 2  # frees an entry, and has no page


class PageCopy(NamedTuple):
    action: CopyAction
    kind: PageKind
    page: int
    entry: int  # the number of the copy that saved it


@dataclass(slots=True)
class _Entry:
    number: int
    kind: PageKind
    key: bytes
    size: int
    worth: Worth
    queue: Worth | None = None  # `NONE` while the first tier has it too, and None while it must not be dropped


class HostBudget:
    """Entries within a number of bytes. Those that the first tier has too go first, and then the least recent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.limit = capacity  # the limit is lower while the system is short of memory
        self.held = 0
        self._queues: dict[Worth, OrderedDict[int, _Entry]] = {worth: OrderedDict() for worth in Worth}
        self._queued: Counter[Worth] = Counter()  # bytes

    def place(self, entry: _Entry, queue: Worth | None) -> None:
        """Move an entry to the end of a queue, or out of them all."""
        if entry.queue is not None:
            del self._queues[entry.queue][entry.number]
            self._queued[entry.queue] -= entry.size
        if queue is not None:
            self._queues[queue][entry.number] = entry
            self._queued[queue] += entry.size
        entry.queue = queue

    def victim(self, size: int, worth: Worth) -> _Entry | None:
        """The next entry to drop for a new one, or None if the new one must yield."""
        order = [Worth.NONE, Worth.SOME, Worth.FULL]
        if worth is Worth.SOME:
            within_half = 2 * (self._queued[Worth.SOME] + size) <= self.limit
            order = [Worth.NONE, Worth.FULL, Worth.SOME] if within_half else order[:2]
        return next((entry for queue in order for entry in self._queues[queue].values()), None)


class HostPages:
    """`sizes` are the bytes of an entry of each `PageKind`. Both kinds of page share `page_bytes`."""

    def __init__(self, sizes: Sequence[int], page_bytes: int, snapshot_bytes: int) -> None:
        self.budgets = pages, snapshots = HostBudget(page_bytes), HostBudget(snapshot_bytes)
        self.backings = [
            Backing(self, kind, size or _BARE_ENTRY, snapshots if kind is PageKind.SNAPSHOT else pages)
            for kind, size in zip(PageKind, sizes, strict=True)
        ]
        self.queued = 0  # the number of the latest copy
        self.finished = 0  # of the latest that is known to have run
        self.awaited = 0  # of the latest that the next step must follow
        self.spared = 0  # free pages of each pool that an allocation passes over, if there are others
        self._copies: list[PageCopy] = []

    def queue(self, copy: PageCopy) -> int:
        self._copies.append(copy)
        self.queued += 1
        return self.queued

    def take(self) -> list[PageCopy]:
        """Hand over the copies that have been queued since the last call."""
        copies, self._copies = self._copies, []
        return copies

    def allow(self, spare: int) -> None:
        """Let the tier grow by at most so many bytes from what it holds now."""
        total = sum(budget.capacity for budget in self.budgets)
        for budget in self.budgets:
            budget.limit = min(budget.capacity, budget.held + max(spare, 0) * budget.capacity // total)

    @contextlib.contextmanager
    def aside(self, spared: int) -> Iterator[None]:
        """For a newcomer, which can wait. The next step need not follow the copies that the body calls for, and the
        `spared` pages that are next in line, whose copies are over, stay for the running sequences."""
        awaited, self.spared = self.awaited, spared
        try:
            yield
        finally:
            self.awaited, self.spared = awaited, 0


class Backing:
    """One pool's part of the second tier."""

    def __init__(self, tier: HostPages, kind: PageKind, size: int, budget: HostBudget) -> None:
        self.tier, self._kind, self._size, self._budget = tier, kind, size, budget
        self._entries: dict[bytes, _Entry] = {}
        self._last_copy: dict[int, int] = {}  # by page
        self._last_load: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    @property
    def usable(self) -> bool:
        return self._size <= self._budget.capacity

    def save(self, page: int, key: bytes, worth: Worth) -> None:
        """Keep a page that is about to be evicted, if it is worth the room."""
        if (entry := self._entries.get(key)) is not None:
            entry.worth = max(entry.worth, worth)
            self._budget.place(entry, entry.worth)
        elif worth and self._make_room(worth):
            self._entries[key] = entry = _Entry(self.tier.queued + 1, self._kind, key, self._size, worth)
            self._budget.held += self._size
            self._budget.place(entry, worth)
            self._last_copy[page] = self.tier.queue(PageCopy(CopyAction.SAVE, self._kind, page, entry.number))

    def claim(self, key: bytes) -> None:
        """Keep an entry until it is loaded."""
        self._budget.place(self._entries[key], None)

    def load(self, page: int, key: bytes) -> Worth:
        entry = self._entries[key]
        self._budget.place(entry, Worth.NONE)
        number = self.tier.queue(PageCopy(CopyAction.LOAD, self._kind, page, entry.number))
        self._last_copy[page] = self._last_load[page] = self.tier.awaited = number
        return entry.worth

    def before_reading(self, page: int) -> None:
        self.tier.awaited = max(self.tier.awaited, self._last_load.get(page, 0))

    def before_writing(self, page: int) -> None:
        self.tier.awaited = max(self.tier.awaited, self._last_copy.get(page, 0))

    def _make_room(self, worth: Worth) -> bool:
        budget = self._budget
        while budget.held + self._size > budget.limit:
            if self._size > budget.limit or (victim := budget.victim(self._size, worth)) is None:
                return False
            budget.place(victim, None)
            budget.held -= victim.size
            del self.tier.backings[victim.kind]._entries[victim.key]
            self.tier.queue(PageCopy(CopyAction.DROP, victim.kind, 0, victim.number))
        return True
