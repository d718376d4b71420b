"""Streamed replies. Events are made as fast as the engine runs, so a slow reader holds neither it nor the model."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from kodkod.protocol import limits
from kodkod.server.http.admission import PIECE, claims_of, log_silent_reader
from kodkod.server.http.body import JsonObject
from kodkod.server.http.dialect import SSE, dialect_of
from kodkod.server.http.errors import ApiError, own_fault
from kodkod.settings.schema import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StreamHooks:
    """Makers of the events that a stream adds by itself."""

    idle_event: Callable[[], JsonObject] | None = None  # in place of a ping, for clients whose timers ignore comments
    error_event: Callable[[ApiError], JsonObject] | None = None  # in place of the dialect's


_NO_HOOKS = StreamHooks()


class EventStream(EventSourceResponse):
    """Sends `chunks` in the framing of the request's dialect, and an error event if they fail.

    A disconnect closes `chunks`. `on_end` is called as soon as they have ended, however much is still to be read.
    """

    def __init__(
        self,
        request: Request,
        chunks: AsyncGenerator[JsonObject, None],
        settings: Settings,
        on_end: Callable[[], None] = lambda: None,
        hooks: StreamHooks = _NO_HOOKS,
    ) -> None:
        self._chunks, self._on_end = chunks, on_end
        self._dialect, self._claim = dialect_of(request.scope), claims_of(request.scope).reply
        self._send_traceback = settings.send_tracebacks
        self._idle_event, self._error_event = hooks.idle_event, hooks.error_event or self._dialect.error_event
        self._interval = settings.sse_ping_interval
        self._backlog: deque[bytes] = deque()
        self._unsent = 0  # bytes
        self._more = asyncio.Event()
        self._filled = False  # the last event is in the backlog, or has been sent
        self._ended = False
        kind = self._dialect.stream_type
        ping = self._interval if kind == SSE and not self._idle_event else 0  # a ping is a comment, which only SSE has
        super().__init__(self._batches(), media_type=kind, ping=ping, sep="\n", send_timeout=limits.SEND_PATIENCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        filling = asyncio.create_task(self._fill())
        filling.add_done_callback(self._end)  # not in the task, which a client that leaves at once never starts
        try:
            await super().__call__(scope, receive, send)
        except SendTimeoutError:
            log_silent_reader()
        finally:
            filling.cancel()
            await asyncio.wait([filling])

    async def _fill(self) -> None:
        dialect = self._dialect
        try:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    self._check_backlog()
                    self._put(dialect.frame(chunk))
                    if self._unsent > PIECE:
                        await asyncio.sleep(0)  # the engine may have more at once, and the reader be quick
        except ApiError as error:
            self._put(dialect.frame(self._error_event(error)))
        except Exception as error:
            logger.exception("A stream failed")
            self._put(dialect.frame(self._error_event(own_fault(error, self._send_traceback))))
        else:
            self._put(dialect.stream_end)
        self._filled = True

    def _check_backlog(self) -> None:
        """End the stream if its reader is too far behind. All unsent events go, so the reply has no gap."""
        try:
            if self._unsent > limits.STREAM_BACKLOG:
                message = f"The client fell over {limits.STREAM_BACKLOG // limits.MB} MB behind the stream."
                raise ApiError(400, f"{message} Read it faster, or ask for fewer logprobs.", code="reader_too_slow")
            self._claim.resize(self._unsent)
        except ApiError as error:
            logger.warning("A stream was ended. %s", error)
            self._backlog.clear()
            self._unsent = 0
            self._claim.resize(0)
            raise

    def _put(self, frame: str) -> None:
        self._backlog.append(event := frame.encode())
        self._unsent += len(event)
        self._more.set()

    def _end(self, _: object) -> None:
        self._ended = True
        self._more.set()
        self._on_end()

    async def _wait_for_more(self) -> None:
        if self._idle_event and self._interval and not self._more.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._more.wait()
            if not self._more.is_set() and not self._filled:
                self._put(self._dialect.frame(self._idle_event()))
        await self._more.wait()

    async def _batches(self) -> AsyncGenerator[bytes, None]:
        """The backlog, in batches of whole events, since a ping may come between two batches."""
        while self._backlog or not self._ended:
            await self._wait_for_more()
            batch = bytearray()
            while self._backlog and len(batch) < PIECE:
                batch += self._backlog.popleft()
            self._unsent -= len(batch)
            self._claim.resize(min(self._claim.amount, self._unsent))
            if not self._backlog and not self._ended:
                self._more.clear()
            if batch:
                yield bytes(batch)
