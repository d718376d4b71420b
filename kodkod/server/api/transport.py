"""What every dialect needs from HTTP: a checked JSON body, event streams, and noticing that the client has left."""

import asyncio
import json
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect, Request

from kodkod.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

# Escapes to ASCII, since a raw U+2028 ends the line for some clients' event parsers.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def parse_body(data: bytes, shape: type[Body]) -> Body:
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


def event_stream(chunks: AsyncGenerator[dict[str, Any], None], ping_interval: float) -> EventSourceResponse:
    """Ends with [DONE], or else with an error event. A disconnect closes `chunks`."""

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(chunks):
            try:
                async for chunk in chunks:
                    yield _event(to_json(chunk))
            except ApiError as error:
                yield _event(to_json(error.body()))
            else:
                yield _event("[DONE]")

    return EventSourceResponse(events(), ping=ping_interval, sep="\n")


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
