"""What every dialect needs from HTTP: a checked JSON body, event streams, and noticing that the client has left."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from kodkod.server.errors import ApiError, own_fault
from kodkod.server.settings import Settings

logger = logging.getLogger(__name__)

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

SEND_PATIENCE = 30.0
"""Seconds that a stream waits for a client that has stopped reading. It holds the model, and so any swap, meanwhile."""

# Escapes to ASCII, since a raw U+2028 ends the line for some clients' event parsers.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


async def read_body(request: Request, shape: type[Body]) -> Body:
    return await run_in_threadpool(_parse_body, await request.body(), shape)


def _parse_body(data: bytes, shape: type[Body]) -> Body:
    try:
        # Unlike the standard parser, this one refuses lone surrogates and bounds the depth.
        fields = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        message = f"The body is not valid JSON: {error}. It must be UTF-8, without NaN, Infinity or lone surrogates."
        raise ApiError(400, message, code="invalid_json") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        return shape.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"]))
        raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param) from error


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


def _event(line: str) -> bytes:
    """Framed here, since the library would search each token's event for line breaks that JSON cannot have."""
    return f"data: {line}\n\n".encode()


class EventStream(EventSourceResponse):
    """Ends with `last`, or else with an error event. A disconnect closes `chunks`."""

    def __init__(
        self,
        chunks: AsyncGenerator[Json, None],
        settings: Settings,
        last: str | None = "[DONE]",
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._events = _events(chunks, last, settings.send_tracebacks)
        self._on_end = on_end
        super().__init__(self._events, ping=settings.sse_ping_interval, sep="\n", send_timeout=SEND_PATIENCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except SendTimeoutError:
            logger.warning("A stream was dropped, because its client read nothing for %g seconds.", SEND_PATIENCE)
        finally:
            self._on_end()  # not in the generator, which a client that leaves at once never starts
            await self._events.aclose()


async def _events(
    chunks: AsyncGenerator[Json, None], last: str | None, send_traceback: bool
) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        try:
            async for chunk in chunks:
                yield _event(to_json(chunk))
        except ApiError as error:
            yield _event(to_json(error.body()))
        except Exception as error:
            logger.exception("A stream failed")
            yield _event(to_json(own_fault(error, send_traceback).body()))
        else:
            if last is not None:
                yield _event(last)


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Run `work`, cancelling it if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
