"""Memory of which a side stream copies some pages, while kernels are given the whole of it and use other pages.

Such work is judged by the bytes that it changes, from the first such copy on. What it reads is not known.
"""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tests.virtual_gpu.cards import HOLLOW
from tests.virtual_gpu.cuda import native, order
from tests.virtual_gpu.cuda.order import Span

_owners: dict[Span, int] = {}  # of whole allocations, so that the next one at the same address starts afresh


def note_copy(card: int, part: Tensor) -> None:
    storage = part.untyped_storage()
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if part.nbytes < storage.nbytes() and _owners.get(whole) != (owner := native.call("owner", card, whole[0])):
        _owners[whole] = owner
        order.forget(whole)


def among(card: int, spans: Sequence[Span]) -> set[Span]:
    return {span for span in spans if span in _owners and _owners[span] == native.call("owner", card, span[0])}


def changes(spans: set[Span], work: Callable[[], None]) -> list[np.ndarray]:
    """Runs `work`. Returns the addresses that it has changed, for each span that has any."""
    views = {start: _bytes_at(start, stop) for start, stop in (() if HOLLOW else spans)}
    before = {start: view.copy() for start, view in views.items()}
    work()
    changed = (start + np.flatnonzero(view != before[start]) for start, view in views.items())
    return [addresses for addresses in changed if len(addresses)]


def _bytes_at(start: int, stop: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * (stop - start)).from_address(start), np.uint8)
