"""Declaring a route: its handler, and all that the OpenAPI document says about it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

from fastapi import Depends, FastAPI, Request, Response
from pydantic import BaseModel

from kodkod.server.http.auth import require_admin_key, require_api_key
from kodkod.server.http.body import Json, read_body
from kodkod.server.http.dialect import Dialect

Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    alias: str | None = None  # a second path
    body: type[BaseModel] | None = None  # the annotation of the handler's parameter `body`
    reply: Any = None  # its return annotation, unless that is `Response`
    event: Any = None  # the type of each event, if the reply can be a stream
    may_miss: bool = False  # its body names a model, which may be unknown
    media_type: str = "application/json"
    head: bool = False  # it answers HEAD too
    probe: bool = False  # the same, and its 503 has the reply's shape
    refuses: bool = False  # it has no reply but an error: its return annotation is `NoReturn`
    dialect: Dialect = field(default_factory=Dialect)


@dataclass(frozen=True)
class Routes:
    """Adds routes to an application, all behind the same kind of key."""

    app: FastAPI
    admin: bool
    declared: list[Route] = field(default_factory=list)

    def add(self, method: str, path: str, summary: str, **details: Any) -> Callable[[Handler], Handler]:
        """Decorates a handler, whose parameter `body` arrives read and checked. `details` are fields of `Route`."""

        def declare(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            refuses = hints["return"] is NoReturn
            reply = None if refuses or hints["return"] is Response else hints["return"]
            route = Route(method, path, summary, body=hints.get("body"), reply=reply, refuses=refuses)
            route = replace(route, **details)
            if kind := route.body:

                async def read(request: Request) -> BaseModel:  # FastAPI's own reading is unbounded
                    return await read_body(request, kind)

                handler.__annotations__["body"] = Annotated[kind, Depends(read)]
            for each_path in filter(None, (path, route.alias)):
                for each_method in ("HEAD", method) if route.probe or route.head else (method,):
                    self._mount(replace(route, method=each_method, path=each_path), handler)
            return handler

        return declare

    def _mount(self, route: Route, handler: Callable[..., Any]) -> None:
        gate = Depends(require_admin_key if self.admin else require_api_key)
        plain: Any = Json | None  # FastAPI would otherwise convert each reply to its annotation
        self.app.add_api_route(route.path, handler, methods=[route.method], dependencies=[gate], response_model=plain)
        self.app.state.dialects[route.path] = route.dialect
        self.declared.append(route)
