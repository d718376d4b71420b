"""HTTP connections: accepting them, and closing those whose client does nothing, so that others can always connect."""

import asyncio
import errno
import logging
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kodkod.protocol import limits

logger = logging.getLogger(__name__)

PATIENCE = 5  # seconds that a connection gets to end by itself, once the server stops

_SPARE_FILES = 128  # for children, downloads and the key file
_GRACE = 0.25  # seconds in which a client is not closed for the sake of another
_AT_ONCE = 64  # connections accepted before the open ones get a turn
_QUIET_SECONDS = 600.0
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class HttpServer(uvicorn.Server):
    """Accepts connections itself, since asyncio would take them until no file is left, and then log each failure."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=limits.IDLE_PATIENCE,
            timeout_graceful_shutdown=PATIENCE,
        )
        super().__init__(config)
        self.open = 0  # connections
        self.awaited: dict[_Connection, float] = {}  # those whose client's turn it is, and since when; oldest first
        self._listener = listener
        self._opening: set[asyncio.Task[Any]] = set()
        self._resting: asyncio.TimerHandle | None = None
        self._limiter = _WarningLimiter()

    async def answer(self) -> None:
        """Serve until `should_exit` is set."""
        await self.serve(sockets=[])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the caller takes them, to stop the engine first: open streams then end with an error, not in silence

    async def main_loop(self) -> None:
        logs = logger, logging.getLogger("uvicorn.error")
        for log in logs:
            log.addFilter(self._limiter)
        self._listener.setblocking(False)
        self._listen()
        try:
            await super().main_loop()
        finally:
            if self._resting is not None:
                self._resting.cancel()
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            for log in logs:
                log.removeFilter(self._limiter)

    def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        loop, most = asyncio.get_running_loop(), _most_connections()
        if self.open >= most:
            self._free_connection()
        for _ in range(min(most - self.open, _AT_ONCE)):
            try:
                link, _address = self._listener.accept()
            except OSError as error:  # mostly that nobody else is waiting
                if error.errno in _OUT_OF_RESOURCES:
                    self._free_connection()
                return
            self.open += 1
            task = loop.create_task(loop.connect_accepted_socket(lambda: _Connection(self), link))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _free_connection(self) -> None:
        """Closes the connection that has waited longest for its client. If there is none, newcomers wait a moment."""
        logger.warning(
            "There are as many connections as the limit on open files allows, so silent ones are closed early. "
            "If they are real clients, raise that limit (ulimit -n)."
        )
        oldest, since = next(iter(self.awaited.items()), (None, 0.0))
        if oldest is not None and time.monotonic() - since >= _GRACE:
            oldest.drop()
        else:
            loop = asyncio.get_running_loop()
            loop.remove_reader(self._listener)
            self._resting = loop.call_later(_GRACE / 5, self._listen)


def _most_connections() -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**31 if files == resource.RLIM_INFINITY else max(files - _SPARE_FILES, files // 2)


class _WarningLimiter(logging.Filter):
    """Lets each connection warning through once in a while, since any stranger can cause them."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[object, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket")):
            return False  # Java's client offers HTTP/2 with every request, and is served as if it had not
        if (now := time.monotonic()) < self._quiet_until.get(record.msg, now):
            return False
        self._quiet_until[record.msg] = now + _QUIET_SECONDS
        return True


class _Connection(H11Protocol):
    """A connection that times its client between requests. It uses h11: httptools loses a body after `Upgrade`."""

    def __init__(self, owner: HttpServer) -> None:
        super().__init__(config=owner.config, server_state=owner.server_state, app_state={})
        self._owner = owner
        self._silence: asyncio.TimerHandle | None = None
        self._unread: asyncio.TimerHandle | None = None
        self._idle = False  # between requests, with no byte of the next

    def drop(self) -> None:
        """Abort the connection, without waiting for the client to read."""
        self._await_client(None)
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_client(limits.HEAD_PATIENCE)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.open -= 1
        self._await_client(None)
        if self._unread is not None:
            self._unread.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        refused_body = not self._answering and self.conn.their_state is h11.SEND_BODY
        was_idle, self._idle = self._idle, False
        super().data_received(data)
        if self._answering:
            self._await_client(None)
            if self.conn.their_state is h11.SEND_BODY:  # the request times its body, but its file may be needed sooner
                self._owner.awaited[self] = time.monotonic()
        elif refused_body and self._silence is not None:  # it is read and dropped, for as long as it keeps its pace
            left = self._silence.when() - self.loop.time() + len(data) / limits.SLOWEST_UPLOAD
            self._idle = self.conn.their_state is h11.IDLE
            self._await_client(limits.IDLE_PATIENCE if self._idle else min(left, limits.BODY_PATIENCE))
        elif was_idle:
            self._await_client(limits.HEAD_PATIENCE)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._answering and self in self.connections:
            self._idle = self.conn.their_state is not h11.SEND_BODY
            self._await_client(limits.IDLE_PATIENCE if self._idle else limits.BODY_PATIENCE)

    def pause_writing(self) -> None:
        """Drop a silent reader later than its request does, or the connection would keep the unsent bytes for ever."""
        super().pause_writing()
        self._unread = self.loop.call_later(2 * limits.SEND_PATIENCE, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread is not None:
            self._unread.cancel()

    def send_400_response(self, msg: str) -> None:
        with suppress(h11.LocalProtocolError):  # a reply has begun already
            super().send_400_response(msg)
        self.transport.close()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _await_client(self, seconds: float | None) -> None:
        """Drop the connection unless this is called again in time. None is for the server's own turn."""
        self._owner.awaited.pop(self, None)
        if self._silence is not None:
            self._silence.cancel()
        self._silence = None
        if seconds is not None:
            self._owner.awaited[self] = time.monotonic()
            self._silence = self.loop.call_later(seconds, self.drop)
