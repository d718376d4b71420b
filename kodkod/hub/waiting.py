"""Waiting for the Hub: as long as its rate limit asks, and never for ever on a silent connection."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from huggingface_hub import errors

logger = logging.getLogger(__name__)

LONGEST_WAIT = 600  # seconds; the Hub counts requests over five minutes
_MOST_WAITS = 5
_CONNECTIONS = 4
_POLL_SECONDS = 0.1

_Answer = TypeVar("_Answer")


def run_watched(jobs: Sequence[Callable[[], _Answer]], watch: Callable[[], None]) -> list[_Answer]:
    """Run jobs on other threads, a few at a time. `watch` is called meanwhile, and raises to leave them behind."""
    futures: list[Future[_Answer]] = [Future() for _ in jobs]
    waiting = deque(zip(jobs, futures, strict=True))

    def work() -> None:
        while True:
            try:
                job, future = waiting.popleft()
            except IndexError:
                return
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    try:
        watch()
        for _ in range(min(_CONNECTIONS, len(jobs))):
            # Not an executor, whose threads Python waits for when it exits.
            threading.Thread(target=work, name="hub", daemon=True).start()
        while True:
            done, unfinished = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            watch()
            if not unfinished:
                return [future.result() for future in futures]
    finally:
        waiting.clear()


def patiently(question: Callable[[], _Answer], pause: Callable[[float], bool | None] | None = None) -> _Answer:
    """Ask again after each wait that the Hub names. `pause` may end the wait, and the asking, by returning true."""
    for _ in range(_MOST_WAITS):
        try:
            return question()
        except errors.HfHubHTTPError as error:
            seconds = asked_wait(error)
            if seconds is None or seconds > LONGEST_WAIT:
                raise
            logger.warning("Hugging Face is busy, and asks for a wait of %.0f s. Waiting.", seconds)
            if (pause or time.sleep)(seconds + 1):  # its figure is rounded down
                raise
    return question()


def asked_wait(error: BaseException) -> float | None:
    """The seconds that a refusal names in Retry-After, as a number or a date, or in the Hub's own RateLimit."""
    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code not in (429, 503):
        return None
    headers = error.response.headers
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
        return float(after)
    if (date := parsedate_tz(after)) is not None and date[0] <= 9999:
        return max(mktime_tz(date) - time.time(), 0)
    exhausted = re.search(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return float(exhausted[1]) if exhausted else None
