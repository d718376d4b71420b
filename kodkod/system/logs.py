"""How log records are written: as text or JSON, with their request's id, and with no key or forged line in them."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from kodkod.terminal import as_text

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
"""Set for all that runs on behalf of one HTTP request."""

_SHORTEST_SECRET = 8  # hiding a key such as "1" would garble the log, and so give the key away


class LogFormat(logging.Formatter):
    """Formats records and hides `secrets`, which may grow later. In JSON, a record's `fields` add keys."""

    def __init__(self, as_json: bool = False, secrets: Collection[str] = ()) -> None:
        super().__init__()
        self._as_json, self._secrets = as_json, secrets

    def format(self, record: logging.LogRecord) -> str:
        message, request_id = self._hide(super().format(record)), REQUEST_ID.get()
        if not self._as_json:
            line = f"[{self._hide(request_id)}] {message}" if request_id else message
            # Only a record's first line starts in the first column.
            line = as_text(line).replace("\n", "\n    ")
            return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {line}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        more = ({"request_id": request_id} if request_id else {}) | getattr(record, "fields", {})
        more = {name: self._hide(value) if isinstance(value, str) else value for name, value in more.items()}
        return json.dumps({"time": time, "level": record.levelname, "logger": record.name, "message": message} | more)

    def _hide(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):  # one may hold another
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "...")
        return text


def use_format(as_json: bool = False, secrets: Collection[str] = ()) -> None:
    """Write the log to standard error, in this form from now on."""
    logging.basicConfig()
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(LogFormat(as_json, secrets))


@contextmanager
def held_back() -> Iterator[None]:
    """Write the records of this block only at its end."""
    held: dict[logging.LogRecord, None] = {}
    handlers = list(logging.getLogger().handlers)

    def hold(record: logging.LogRecord) -> bool:
        held[record] = None
        return False

    for handler in handlers:
        handler.addFilter(hold)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(hold)
            for record in held:
                handler.handle(record)


@contextmanager
def warnings_logged() -> Iterator[list[str]]:
    """Collect the warnings of this block, such as a fallback to slower kernels, for a report to repeat."""
    messages: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger, listener = logging.getLogger("kodkod"), Listener(logging.WARNING)
    logger.addHandler(listener)
    try:
        yield messages
    finally:
        logger.removeHandler(listener)
