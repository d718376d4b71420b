"""The ASGI application: its routes, the gates in front of them, and errors in one shape."""

from functools import partial
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kodkod.errors import KodkodError
from kodkod.server.api.anthropic.routes import anthropic_routes
from kodkod.server.api.infill.routes import infill_routes
from kodkod.server.api.kobold.routes import kobold_routes
from kodkod.server.api.monitoring import monitoring_routes
from kodkod.server.api.ollama.routes import ollama_routes
from kodkod.server.api.openai.embeddings import embedding_routes
from kodkod.server.api.openai.routes import generation_routes
from kodkod.server.api.openapi import openapi_route
from kodkod.server.api.rerank.routes import rerank_routes
from kodkod.server.api.responses.routes import responses_routes
from kodkod.server.api.routes import Routes
from kodkod.server.api.tabby.downloads import download_routes
from kodkod.server.api.tabby.listings import listing_routes
from kodkod.server.api.tabby.loading import load_routes
from kodkod.server.api.tabby.status import status_routes
from kodkod.server.api.tabby.switches import switch_routes
from kodkod.server.api.tabby.tokens import token_routes
from kodkod.server.http.admission import LimitRequests
from kodkod.server.http.auth import RequireKey
from kodkod.server.http.dialect import error_response
from kodkod.server.http.drain import AdmitUntilDrain
from kodkod.server.http.errors import ApiError, own_fault
from kodkod.server.http.keys import KeyFile
from kodkod.server.http.origins import guard_origins
from kodkod.server.monitoring.request_log import ID_HEADER, RecordRequests
from kodkod.server.services import Services
from kodkod.system.logs import REQUEST_ID

_FOR_ANY_KEY = (
    generation_routes,
    embedding_routes,
    monitoring_routes,
    status_routes,
    listing_routes,
    token_routes,
    kobold_routes,
    infill_routes,
    rerank_routes,
    anthropic_routes,
    responses_routes,
    ollama_routes,
)
_FOR_THE_ADMIN = (load_routes, switch_routes, download_routes)
_FIELDS_OF_TEXT = ("messages", "text", "tools", "functions")
_LONGEST_SUMMARY = 300


def create_app(services: Services, key_file: KeyFile | None) -> FastAPI:
    """Build the application. Without a key file, authentication is off."""
    app, settings = FastAPI(openapi_url=None), services.settings
    app.state.dialects = {}  # by path
    routes, admin_routes = Routes(app, admin=False), Routes(app, admin=True)
    for group, adders in ((routes, _FOR_ANY_KEY), (admin_routes, _FOR_THE_ADMIN)):
        for add in adders:
            add(group, services)
    openapi_route(routes, admin_routes)
    for kind in (ApiError, KodkodError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, partial(_handle_error, settings.send_tracebacks))
    app.add_middleware(LimitRequests, settings=settings)
    app.add_middleware(AdmitUntilDrain, drain=services.drain)
    app.add_middleware(RequireKey, file=key_file)
    guard_origins(app, settings.allowed_origins, key_file is not None)
    app.add_middleware(RecordRequests, settings=settings, metrics=services.metrics)
    return app


async def _handle_error(send_traceback: bool, request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers, error = error.headers, _no_route(request, error)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client left.")
    elif isinstance(error, KodkodError):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        # This reply passes no middleware, and uvicorn drops the connection once it has logged the traceback.
        headers = {"Connection": "close", ID_HEADER: REQUEST_ID.get() or ""}
        error = own_fault(error, send_traceback)
    request.scope["state"].setdefault("summary", _summary(error))
    return error_response(request.scope, error, headers)


def _summary(error: ApiError) -> str:
    """An error's text for the log, since some clients show only the status. It never quotes the user's text."""
    if error.code == "invalid_constraint" or (error.code is None and error.param in _FIELDS_OF_TEXT):
        return " ".join(filter(None, (error.code, error.param)))
    return repr(str(error)[:_LONGEST_SUMMARY])


def _no_route(request: Request, error: HTTPException) -> ApiError:
    path = quote(request.scope["path"][:_LONGEST_SUMMARY])
    routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models; docs/reference/api.md lists the rest"
    return ApiError(error.status_code, f"{request.method} {path}: {error.detail}. There are {routes}.")
