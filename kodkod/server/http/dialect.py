"""How a dialect words its errors and frames its streams."""

from collections.abc import Mapping
from typing import Literal, NotRequired

from starlette.responses import JSONResponse
from starlette.types import Scope
from typing_extensions import TypedDict

from kodkod.server.http.body import Json, JsonObject, to_json
from kodkod.server.http.errors import ApiError

SSE = "text/event-stream"

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}}


class ErrorCause(TypedDict):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None
    trace: NotRequired[str]


class ErrorEvent(TypedDict):
    error: ErrorCause


class Error(ErrorEvent):
    detail: str  # which TabbyAPI's clients read


class Dialect:
    """The server's default, which is OpenAI's. Another dialect overrides what differs."""

    error_type: type = Error
    error_event_type: type = ErrorEvent
    stream_type = SSE
    stream_end = "data: [DONE]\n\n"  # sent last, unless the stream fails

    def error(self, error: ApiError) -> JsonObject:
        """The body of a reply that is an error."""
        return {**self.error_event(error), "detail": error.message}

    def error_event(self, error: ApiError) -> JsonObject:
        """The event that ends a stream which fails."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        trace = {"trace": error.trace} if error.trace else {}
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code, **trace}}

    def frame(self, event: JsonObject) -> str:
        """An event as it is sent. sse_starlette would search each one for line breaks, which JSON cannot have."""
        return f"data: {to_json(event)}\n\n"

    def frame_schema(self, event: Json) -> Json:
        """The JSON schema of a frame, from that of the event in it."""
        data = {"type": "string", "contentMediaType": "application/json", "contentSchema": event}
        fields = ({"data": each, "event": {"const": "message"}} for each in (data, {"const": "[DONE]"}))
        return {"anyOf": [{"type": "object", "properties": each, "required": ["data"]} for each in fields]}


class NamedEvents(Dialect):
    """A dialect in which each event's `type` is also the name of its frame, and no marker ends the stream."""

    stream_end = ""

    def frame(self, event: JsonObject) -> str:
        return f"event: {event['type']}\n{super().frame(event)}"

    def frame_schema(self, event: Json) -> Json:
        data = {"type": "string", "contentMediaType": "application/json", "contentSchema": event}
        fields = {"data": data, "event": {"type": "string"}}
        return {"anyOf": [{"type": "object", "properties": fields, "required": ["data", "event"]}]}


def dialect_of(scope: Scope) -> Dialect:
    """The dialect of a request's path, or of the route above it. Middleware needs it before one has been matched."""
    dialects, parts = scope["app"].state.dialects, scope["path"].split("/", 3)
    paths = ("/".join(parts[:depth]) for depth in (4, 3, 2))
    return next(filter(None, map(dialects.get, paths)), None) or Dialect()


def error_response(scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    closing = {"Connection": "close"} if error.hang_up else {}
    headers = {**_HEADERS.get(error.status, {}), **closing, **(headers or {})}
    return JSONResponse(dialect_of(scope).error(error), error.status, headers)
