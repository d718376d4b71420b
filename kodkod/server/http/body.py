"""What every dialect needs from HTTP: a checked JSON body, JSON replies, and noticing that the client has left."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kodkod.protocol import limits
from kodkod.server.http.admission import claims_of
from kodkod.server.http.errors import ApiError
from kodkod.system.surrogates import mended_json

Json = dict[str, Any]
JsonObject = Mapping[str, object]  # to which a `TypedDict` belongs too
Body = TypeVar("Body", bound=BaseModel)
Result = TypeVar("Result")

_LONGEST_PARAM = 100

# Escapes to ASCII, since a raw U+2028 ends the line for some clients' event parsers.
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def has_body(headers: Mapping[str, str]) -> bool:
    return "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0


async def read_body(request: Request, shape: type[Body]) -> Body:
    data = bytearray()
    async for piece in request.stream():  # `body()` would keep a copy for as long as the request is open
        data += piece
    return await claims_of(request.scope).work(lambda: validated(_parsed(data), shape))


def _parsed(data: bytearray) -> Json:
    if sum(map(data.count, b",[{")) > limits.JSON_VALUES:
        message = f"The body has over {limits.JSON_VALUES} values, counted by commas and brackets. Split the request."
        raise ApiError(413, message, code="body_too_large")
    try:
        fields = _loaded(data)
    except ValueError as error:
        message = f"The body is not valid JSON: {error}. It must be UTF-8, without NaN or Infinity."
        if str(error).startswith("recursion limit"):
            message = f"The body is nested more than {limits.JSON_DEPTH} deep. Flatten it."
        raise ApiError(400, message, code="invalid_json") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    if len(fields) > limits.FIELDS:
        raise ApiError(400, f"The body has {len(fields)} fields. Send at most {limits.FIELDS}.")
    return fields


def _loaded(data: bytearray) -> object:
    """Parse JSON with pydantic, which bounds the depth. The rare body that is not clean UTF-8 is mended first."""
    try:
        return from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        # Windows' editors and PowerShell save a file for `curl -d @file` with a BOM, or as UTF-16.
        encoding = json.detect_encoding(data)
        clean = mended_json(bytes(data) if encoding == "utf-8" else data.decode(encoding).encode())
        if clean == data:
            raise
    return from_json(clean, allow_inf_nan=False, cache_strings="keys")


def validated(fields: Json, shape: type[Body]) -> Body:
    """The checked body, or an `ApiError` that names the first wrong field. A null counts as left out."""
    try:
        return shape.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        param = ".".join(map(str, first["loc"]))[:_LONGEST_PARAM]
        raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param) from error


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


async def json_reply(request: Request, make: Callable[[], JsonObject]) -> Response:
    """A JSON reply that may be large: it is made off the event loop, and counted until it has been read."""
    claims = claims_of(request.scope)
    data = await claims.work(lambda: to_json(make()).encode())
    claims.reply.resize(len(data))
    return Response(data, media_type="application/json")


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
