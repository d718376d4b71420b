"""The ASGI application: routes, authentication, errors in one shape, and the request log."""

import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kodkod.server.api.openai.routes import openai_routes
from kodkod.server.auth import KeyFile, RequireKey
from kodkod.server.errors import ApiError
from kodkod.server.host import Host

logger = logging.getLogger(__name__)


def create_app(host: Host, key_file: KeyFile | None, ping_interval: float) -> FastAPI:
    """Without a key file, authentication is off."""
    app = FastAPI(openapi_url=None)
    app.include_router(openai_routes(host, ping_interval))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if problem := host.problem:
            issue = {"time": host.changed_at.isoformat(), "description": problem}
            return JSONResponse({"status": "unhealthy", "issues": [issue]}, 503)
        return JSONResponse({"status": "healthy", "issues": []})

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    if key_file:
        app.add_middleware(RequireKey, file=key_file)
    app.add_middleware(LogRequests)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}. There are {routes}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client left.")
    elif not isinstance(error, ApiError):
        headers = {"Connection": "close"}  # uvicorn drops the connection once it has logged the traceback
        error = ApiError(500, "The server met a fault of its own. Its log has the details.")
    # Only the code and the field are logged, since a message may quote the user's text.
    request.scope["state"].setdefault("summary", " ".join(quote(part) for part in (error.code, error.param) if part))
    response = error.response()
    response.headers.update(headers or {})
    return response


@dataclass(frozen=True)
class LogRequests:
    """Middleware that logs a line as each request ends, with the `summary` that its handler left in the state."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, state = time.monotonic(), 500, scope.setdefault("state", {})

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            if scope["path"] != "/health":  # probes would drown the rest
                summary = f": {state['summary']}" if state.get("summary") else ""
                elapsed = time.monotonic() - started
                logger.info("%s %s %d in %.2f s%s", scope["method"], quote(scope["path"]), status, elapsed, summary)
