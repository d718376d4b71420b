"""The time that a load may spend on contests. Compiling is not counted."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kodkod.kernels.ops.recording.dry_run import is_dry

LOAD_SECONDS = 20.0
_LEAST_RESERVE = 1.0  # seconds


class OutOfTime(Exception):
    """Another step of a contest might pass the budget."""


class Budget:
    def __init__(self, seconds: float = LOAD_SECONDS, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds, self._clock = seconds, clock
        self._spent = 0.0
        self._since: float | None = None  # while the clock runs
        self._charging = False
        self._last_step = 0.0
        self._reserve = self._longest = _LEAST_RESERVE  # the two longest steps

    @property
    def spent(self) -> float:
        return self._spent if self._since is None else self._spent + self._clock() - self._since

    @contextmanager
    def charging(self) -> Iterator[None]:
        if self._charging:  # a candidate's check has met another contest
            yield
            return
        self._charging, self._last_step = True, self._spent
        self._resume()
        try:
            with _around_compiling(self._pause, self._resume):
                yield
        finally:
            self._pause()
            self._charging = False

    @contextmanager
    def sparing(self, seconds: float) -> Iterator[None]:
        """Keeps `seconds` for the contests that come after the body."""
        self.seconds -= seconds
        try:
            yield
        finally:
            self.seconds += seconds

    def begin_step(self) -> None:
        """Raises `OutOfTime` unless there is room for the second longest step so far, since none can be interrupted.

        The longest is apt to be the one that started a library, which may take seconds, but only once.
        """
        self._resume()  # a compiler that fails leaves the clock paused
        spent = self.spent
        _, self._reserve, self._longest = sorted((self._reserve, self._longest, spent - self._last_step))
        self._last_step = spent
        if spent + self._reserve > self.seconds:
            raise OutOfTime

    def _pause(self) -> None:
        self._spent, self._since = self.spent, None

    def _resume(self) -> None:
        if self._since is None:
            self._since = self._clock()


@contextmanager
def _around_compiling(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Calls `before` when Triton meets a variant that is new to this process, and `after` once that is on the card."""
    try:
        from triton import knobs
    except ImportError:  # the reference kernels have contests too, of graphs
        yield
        return
    runtime, hook = knobs.runtime, knobs.runtime.jit_cache_hook

    def on_new_variant(**facts: Any) -> Any:
        if not is_dry():
            before()
        return hook and hook(**facts)

    def on_loaded(*_: object) -> None:
        after()

    runtime.jit_cache_hook = on_new_variant
    runtime.kernel_load_end_hook.add(on_loaded)
    try:
        yield
    finally:
        runtime.kernel_load_end_hook.remove(on_loaded)
        runtime.jit_cache_hook = hook
