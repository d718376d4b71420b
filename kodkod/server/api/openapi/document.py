"""The OpenAPI document, put together from the route table, and the route that serves it."""

import re
from collections.abc import Collection, Sequence
from functools import cache

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute

from kodkod.server.api.openapi.bodies import body_schemas
from kodkod.server.api.openapi.operations import OPERATIONS, SPEC_PATH, Operation
from kodkod.server.api.openapi.replies import REPLIES, TEXT, either, named, record
from kodkod.server.http.auth import OPEN_PATHS
from kodkod.server.http.body import Json, to_json
from kodkod.version import __version__

_JSON = "application/json"
_ABOUT = (
    "An OpenAI-compatible server, with TabbyAPI's routes for loading and listing. At the top level of a body, null is "
    "the same as leaving a field out, and unknown fields are ignored. A stream that fails ends with an error event. "
    "The schema of a stream describes each of its events."
)
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "An API key, or the admin key."},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key", "description": "An API key, or the admin key."},
    "adminBearer": {"type": "http", "scheme": "bearer", "description": "The admin key."},
    "adminKey": {"type": "apiKey", "in": "header", "name": "X-Admin-Key", "description": "The admin key."},
}
_REFUSALS = {
    400: "The request cannot be served as it is. The message says what to change.",
    401: "The key is missing or wrong, or is not the admin's.",
    403: "The page's origin is not among allowed_origins.",
    404: "There is no such model for this key.",
    408: "The body arrived too slowly.",
    413: "The body is too large.",
    429: "The server holds as much work as it may. Retry-After says when to try again.",
    500: "A fault of the server or of its engine.",
    503: "No model can take the request now, or the server is stopping. Retry-After says when to try again.",
}


def spec_routes(routers: Sequence[APIRouter], admin_paths: Collection[str]) -> APIRouter:
    """`routers` hold all of the application's other routes."""
    router = APIRouter()

    @cache
    def text() -> str:
        return to_json(_document([*routers, router], admin_paths))

    @router.get(SPEC_PATH)
    def describe() -> Response:
        return Response(text(), media_type=_JSON)

    return router


def _document(routers: Sequence[APIRouter], admin_paths: Collection[str]) -> Json:
    paths: dict[str, Json] = {}
    for route in (route for router in routers for route in router.routes if isinstance(route, APIRoute)):
        for method in map(str.lower, route.methods or ()):
            path = route.path_format
            paths.setdefault(path, {})[method] = _operation(method, path, admin=path in admin_paths)
    bodies = body_schemas(operation.body for operation in OPERATIONS.values() if operation.body)
    refusals = {
        str(status): {"description": text, "content": {_JSON: {"schema": named("Error")}}}
        for status, text in _REFUSALS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "kodkod", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": bodies | REPLIES, "responses": refusals, "securitySchemes": _SCHEMES},
    }


def _operation(method: str, path: str, *, admin: bool) -> Json:
    operation, variables = OPERATIONS[path], re.findall(r"{(\w+)}", path)
    schemes = () if path in OPEN_PATHS else ("adminBearer", "adminKey") if admin else ("bearer", "apiKey")
    possible = {401: bool(schemes), 404: bool(variables), **dict.fromkeys((408, 413, 429), method == "post")}
    responses: Json = {"200": {"description": "Success.", "content": _content(operation)}}
    responses |= {str(n): {"$ref": f"#/components/responses/{n}"} for n in _REFUSALS if possible.get(n, True)}
    if operation.probe:
        responses["503"] = {"description": "Not healthy. The issues say why.", "content": _content(operation)}
    if method == "head":
        responses = {status: {"description": "As for GET, with no body."} for status in responses}
    described: Json = {
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "summary": operation.summary,
        "security": [{scheme: []} for scheme in schemes],
        "responses": responses,
    }
    if variables:
        described["parameters"] = [{"name": name, "in": "path", "required": True, "schema": TEXT} for name in variables]
    if operation.body:
        described["requestBody"] = {"required": True, "content": {_JSON: {"schema": named(operation.body.__name__)}}}
    return described


def _content(operation: Operation) -> Json:
    content: Json = {operation.media_type: {"schema": operation.reply}} if operation.reply else {}
    if operation.event:
        data = {**TEXT, "contentMediaType": _JSON, "contentSchema": either(operation.event, named("ErrorEvent"))}
        events = (record({"event": {"const": "message"}}, data=each) for each in (data, {"const": "[DONE]"}))
        content["text/event-stream"] = {"schema": either(*events)}
    return content
