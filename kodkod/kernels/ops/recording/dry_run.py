"""A dry run finds out which kernel variants a model needs. Nothing is launched, so no result is compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DRY = ContextVar("dry", default=False)


def is_dry() -> bool:
    return _DRY.get()


@contextmanager
def dry_run() -> Iterator[None]:
    token = _DRY.set(True)
    try:
        yield
    finally:
        _DRY.reset(token)
