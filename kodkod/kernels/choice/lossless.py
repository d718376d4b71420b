"""A self-check allows only for FP16's rounding, so products that round to int8 stand aside while one runs.

They are checked in their contests, against the products that take their place here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOSSLESS = ContextVar("lossless", default=False)


def is_lossless() -> bool:
    return _LOSSLESS.get()


@contextmanager
def lossless() -> Iterator[None]:
    token = _LOSSLESS.set(True)
    try:
        yield
    finally:
        _LOSSLESS.reset(token)
