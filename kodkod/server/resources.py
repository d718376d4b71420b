"""What the serving process asks of the system before it starts, so that it can run for months."""

import ctypes
import os
import resource
from contextlib import suppress

_FILES = 65536
_M_ARENA_MAX = -8  # in glibc's malloc.h


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files would be met before the queue is full, and would stop the probes too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES if hard == resource.RLIM_INFINITY else min(hard, _FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def share_one_heap() -> None:
    """glibc spreads threads over eight heaps a core, and each keeps the most that it ever held, such as a tokenizer.

    Unlike the variable, this does not reach the engine's process.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
