"""Work in the middle of a step that no graph can hold. A recorder repeats it as a whole, between two graphs."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

Work = Callable[[], None]

_TAKER: ContextVar[Callable[[Work], None] | None] = ContextVar("taker", default=None)


def on_host(work: Work) -> None:
    """Runs `work` outside any graph. It may wait for the device, and must keep alive the tensors that it uses."""
    if (taker := _TAKER.get()) is None:
        work()
    else:
        taker(work)


@contextlib.contextmanager
def diverted(taker: Callable[[Work], None]) -> Iterator[None]:
    """Makes `on_host` hand its work to `taker`, and not run it."""
    token = _TAKER.set(taker)
    try:
        yield
    finally:
        _TAKER.reset(token)
