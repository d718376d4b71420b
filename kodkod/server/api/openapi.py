"""The OpenAPI document, written from the declared routes. FastAPI cannot write it, since it reads no body here."""

import re
from functools import cache
from typing import Any

from fastapi import Response
from pydantic import AliasChoices, PlainValidator, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from kodkod.server.api.routes import Route, Routes
from kodkod.server.http.auth import OPEN_PATHS
from kodkod.server.http.body import Json, to_json
from kodkod.server.http.dialect import Dialect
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
# Generated clients take their names from the document, which keeps these whatever the classes are called.
_PUBLISHED_NAMES = {
    "BodyMessage": "Message",
    "ReplyUsage": "Usage",
    "LoadEvent": "LoadStep",
    "PresetList": "Presets",
    "Listing[ModelCard]": "ModelList",
    "Listing[LoraCard]": "LoraList",
    "Listing[str]": "TemplateList",
}


class _Generator(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(_PUBLISHED_NAMES.get(name, name))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def typed_dict_schema(self, schema: Any) -> Json:
        return {key: value for key, value in super().typed_dict_schema(schema).items() if key != "title"}

    def model_schema(self, schema: Any) -> Json:
        """A body's schema, with each field under all of its names."""
        described = super().model_schema(schema)
        properties = described["properties"]
        for name, field in schema["cls"].model_fields.items():
            alias = field.validation_alias
            main, *others = names = alias.choices if isinstance(alias, AliasChoices) else [name]
            bare = {key: value for key, value in properties[main].items() if key != "default"}
            if any(isinstance(check, PlainValidator) for check in field.metadata):
                properties[main] = bare  # its default is in the checked form, which clients need not be able to send
            properties |= {other: bare | {"description": f"Another name for {main}."} for other in others}
            if others and main in described.get("required", ()):
                described["required"].remove(main)
                described.setdefault("allOf", []).append({"anyOf": [{"required": [each]} for each in names]})
        return described


def openapi_route(routes: Routes, admin_routes: Routes) -> None:
    @cache
    def text() -> str:
        return to_json(_Document().of(routes, admin_routes))

    @routes.add("GET", "/openapi.json", "This description", reply=Json)
    def describe() -> Response:
        return Response(text(), media_type=_JSON)


class _Document:
    def __init__(self) -> None:
        self._schemas: Json = {}  # the named ones

    def of(self, *groups: Routes) -> Json:
        paths: dict[str, Json] = {}
        for routes in groups:
            for route in routes.declared:
                path = route.path.replace(":path}", "}")
                paths.setdefault(path, {})[route.method.lower()] = self._operation(route, path, routes.admin)
        refusals = {str(status): self._refusal(status, Dialect()) for status in _REFUSALS}
        return {
            "openapi": "3.1.0",
            "info": {"title": "kodkod", "version": __version__, "description": _ABOUT},
            "paths": paths,
            "components": {"schemas": self._schemas, "responses": refusals, "securitySchemes": _SCHEMES},
        }

    def _operation(self, route: Route, path: str, admin: bool) -> Json:
        variables = re.findall(r"{(\w+)}", path)
        schemes = () if path in OPEN_PATHS else ("adminBearer", "adminKey") if admin else ("bearer", "apiKey")
        possible = {401: bool(schemes), 404: bool(variables) or route.may_miss}
        possible |= dict.fromkeys((408, 413, 429), route.method == "POST")
        responses: Json = {} if route.refuses else {"200": {"description": "Success.", "content": self._content(route)}}
        for status in (status for status in _REFUSALS if possible.get(status, True)):
            responses[str(status)] = {"$ref": f"#/components/responses/{status}"}
            if route.dialect.error_type is not Dialect.error_type:
                responses[str(status)] = self._refusal(status, route.dialect)
        if route.probe:
            responses["503"] = {"description": "Not healthy. The issues say why.", "content": self._content(route)}
        if route.method == "HEAD":
            responses = {status: {"description": "As for GET, with no body."} for status in responses}
        described: Json = {
            "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", path)]),
            "summary": route.summary,
            "security": [{scheme: []} for scheme in schemes],
            "responses": responses,
        }
        if variables:
            parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
            described["parameters"] = [{"name": name, **parameter} for name in variables]
        if route.body:
            described["requestBody"] = {"required": True, "content": {_JSON: {"schema": self._schema(route.body)}}}
        return described

    def _refusal(self, status: int, dialect: Dialect) -> Json:
        return {"description": _REFUSALS[status], "content": {_JSON: {"schema": self._schema(dialect.error_type)}}}

    def _content(self, route: Route) -> Json:
        content: Json = {route.media_type: {"schema": self._schema(route.reply)}} if route.reply else {}
        if route.event:
            event = self._schema(route.event | route.dialect.error_event_type)
            content[route.dialect.stream_type] = {"schema": route.dialect.frame_schema(event)}
        return content

    def _schema(self, kind: Any) -> Json:
        """The schema of a type, in which each class is a reference to a named schema."""
        wanted: list[Any] = [(None, "validation", TypeAdapter(kind))]
        reference = "#/components/schemas/{model}"
        schemas, named = TypeAdapter.json_schemas(wanted, ref_template=reference, schema_generator=_Generator)
        self._schemas |= named.get("$defs", {})
        return schemas[None, "validation"]
