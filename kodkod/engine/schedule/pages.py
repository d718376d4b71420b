"""The cache's pages: who holds them, and which ones can be found again by their contents."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from enum import IntEnum

from kodkod.protocol.types import pages_for

DUMMY_PAGE = 0
"""Takes the writes of the rows that pad a step. It is never handed out."""

BEHIND_WINDOW = 2
"""Pages that are kept behind a sliding window, so that taking a few tokens back recomputes nothing."""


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
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * (total + 1)
        self._blank = list(range(total, DUMMY_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._pages_of: dict[bytes, list[int]] = {}
        self._key_of: dict[int, bytes] = {}
        self._worth: dict[bytes, Worth] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def allocate(self) -> int:
        """A page to write to. Evicts the page that has been idle longest if none is blank."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._pages_of[key := self._key_of.pop(page)], self._worth[key]
        self._holders[page] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return pages[0] if (pages := self._pages_of.get(key)) else None

    def share(self, page: int) -> None:
        """Hold a page that `find` returned."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def share_key(self, key: bytes) -> int:
        """Hold the page with this key, which must be in the index."""
        self.share(page := self._pages_of[key][0])
        return page

    def publish(self, page: int, key: bytes, worth: Worth = Worth.FULL) -> None:
        """Enter a full page, which will not be written again, in the index. It replaces an idle one with its key."""
        if page in self._key_of:
            return
        self._worth[key] = max(worth, self._worth.get(key, worth))
        pages = self._pages_of.setdefault(key, [])
        if pages and pages[0] in self._idle:
            del self._idle[pages[0]]
            self._blank_out(pages[0])
        pages.append(page)
        self._key_of[page] = key

    def appraise(self, key: bytes, worth: Worth) -> None:
        """Raise the worth of the page with this key, if there is one."""
        if key in self._worth:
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

    def _blank_out(self, page: int) -> None:
        if page in self._key_of:
            self._pages_of[self._key_of.pop(page)].remove(page)
        self._blank.append(page)
