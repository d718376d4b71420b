"""The cache's pages: who holds them, and which ones can be found again by their contents."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

from kodkod.protocol.types import pages_for

if TYPE_CHECKING:
    from kodkod.engine.schedule.host_pages import Backing

DUMMY_PAGE = 0
"""Takes the writes of the rows that pad a step. It is never handed out."""

BEHIND_WINDOW = 2
"""Pages that are kept behind a sliding window, so that taking a few tokens back recomputes nothing."""

_EXCHANGED = 16
"""Pages that are evicted and then filled from the second tier at once. It needs only so many more to swap two chats."""


class Worth(IntEnum):
    """How likely a page or a snapshot is to be wanted once it is evicted."""

    NONE = 0  # the second tier does not take it
    SOME = 1  # such entries cannot push the others out of more than half of the tier
    FULL = 2


def window_reach(window: int) -> int:
    """The most window pages that a sequence holds while it generates."""
    return pages_for(window) + BEHIND_WINDOW + 2


def root_key(salt: bytes, short: bool) -> bytes:
    """The parent key of a sequence's first page. Sequences with different roots have no key in common."""
    return hashlib.blake2b(salt, digest_size=16, person=b"short root" if short else b"root").digest()


def page_key(parent: bytes, tokens: Iterable[int]) -> bytes:
    """A name for a full page. It covers all earlier tokens too, through the key of the page before."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Pages 1 to `total`. Each is blank, held by sequences, or idle: held by none but still in the prefix index.

    Several held pages may have one key, if their sequences each computed it. The last to be released becomes idle.

    With a `backing`, an evicted page goes to the second tier, and `has` and `hold` reach it there.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.backing: Backing | None = None
        self._holders = [0] * (total + 1)
        self._blank = list(range(total, DUMMY_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._pages_of: dict[bytes, list[int]] = {}
        self._key_of: dict[int, bytes] = {}
        self._worth: dict[bytes, Worth] = {}
        self._offered: set[int] = set()  # idle pages that `save_ahead` has dealt with

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        """A page to write to. Evicts the page that has been idle longest if none is blank."""
        passed = 0 if self.backing is None else min(self.backing.tier.spared, self.free - 1)
        if passed < len(self._blank):
            page = self._blank.pop(-1 - passed)
        else:
            self._evict(page := next(itertools.islice(self._idle, passed - len(self._blank), None)))
        if self.backing is not None:
            self.backing.before_writing(page)
        self._holders[page] = 1
        return page

    def save_ahead(self, count: int) -> None:
        """Start to save what the next `count` allocations would evict, so that they need not wait for that."""
        if self.backing is not None and count > len(self._blank):
            for page in itertools.islice(self._idle, count - len(self._blank)):
                if page not in self._offered and (worth := self._worth[key := self._key_of[page]]):
                    self._offered.add(page)
                    self.backing.save(page, key, worth)

    def find(self, key: bytes) -> int | None:
        return pages[0] if (pages := self._pages_of.get(key)) else None

    def key_of(self, page: int) -> bytes | None:
        return self._key_of.get(page)

    def has(self, key: bytes) -> bool:
        """Whether either tier has the page with this key."""
        return key in self._pages_of or (self.backing is not None and key in self.backing)

    def cost(self, keys: Sequence[bytes]) -> int:
        """The free pages that `hold` would take."""
        return sum((page := self.find(key)) is None or not self._holders[page] for key in keys)

    def share(self, page: int) -> None:
        """Hold a page that `find` returned."""
        self._leave_idle(page)
        self._holders[page] += 1
        if self.backing is not None:
            self.backing.before_reading(page)

    def claim(self, keys: Sequence[bytes]) -> None:
        """Keep the second tier from dropping what `hold` is about to take from it."""
        for key in keys:
            if self.backing is not None and key not in self._pages_of:
                self.backing.claim(key)

    def hold(self, keys: Sequence[bytes]) -> list[int]:
        """Hold the pages with these keys, which the pool `has`. Their `cost` must be free."""
        self.claim(keys)
        missing = []
        for key in keys:
            if (page := self.find(key)) is None:
                missing.append(key)
            else:
                self.share(page)
        for start in range(0, len(missing), _EXCHANGED):
            assert self.backing is not None
            for key, page in [(key, self.allocate()) for key in missing[start : start + _EXCHANGED]]:
                self.publish(page, key, self.backing.load(page, key))
        return [self._pages_of[key][0] for key in keys]

    def share_key(self, key: bytes) -> int:
        return self.hold([key])[0]

    def publish(self, page: int, key: bytes, worth: Worth = Worth.FULL) -> None:
        """Enter a full page, which will not be written again, in the index. It replaces an idle one with its key."""
        if page in self._key_of:
            return
        self._worth[key] = max(worth, self._worth.get(key, worth))
        pages = self._pages_of.setdefault(key, [])
        if pages and pages[0] in self._idle:
            self._leave_idle(pages[0])
            self._blank_out(pages[0])
        pages.append(page)
        self._key_of[page] = key

    def appraise(self, key: bytes | None, worth: Worth) -> None:
        """Raise the worth of the page with this key, if there is one."""
        if key is not None and key in self._worth:
            self._worth[key] = max(worth, self._worth[key])

    def demote(self, key: bytes) -> None:
        """Make the page with this key the next to be evicted, if it is idle."""
        if (page := self.find(key)) is not None and page in self._idle:
            self._idle.move_to_end(page, last=False)

    def release(self, page: int) -> None:
        assert self._holders[page] > 0
        self._holders[page] -= 1
        if self._holders[page] == 0:
            if page in self._key_of and len(self._pages_of[self._key_of[page]]) == 1:
                self._idle[page] = None
            else:
                self._blank_out(page)

    def _leave_idle(self, page: int) -> None:
        self._idle.pop(page, None)
        self._offered.discard(page)

    def _evict(self, page: int) -> None:
        self._leave_idle(page)
        del self._pages_of[key := self._key_of.pop(page)]
        worth = self._worth.pop(key)
        if self.backing is not None:
            self.backing.save(page, key, worth)

    def _blank_out(self, page: int) -> None:
        if page in self._key_of:
            self._pages_of[self._key_of.pop(page)].remove(page)
        self._blank.append(page)
