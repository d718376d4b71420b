"""Each request's id, its count and its line in the log, and the request itself where the settings ask for it."""

import json
import logging
import re
import secrets
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kodkod.protocol.limits import MB
from kodkod.protocol.types import PAGE_SIZE
from kodkod.server.generation.generation import Generation
from kodkod.server.monitoring.metrics import Metrics
from kodkod.settings.schema import Settings
from kodkod.system.logs import REQUEST_ID
from kodkod.system.units import size_text

logger = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"

_PROBES = frozenset({"/health", "/health/live", "/health/ready", "/metrics"})  # neither counted nor logged
_CHATS = frozenset({"/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"})
_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_SHOWN_HEADERS = ("user-agent", "content-type", "accept", "origin", "host")  # any other may hold a secret
_SECRET_FIELD = re.compile(r"^(hf_|access_|auth_)?token$|(api|admin)[-_]?key|^authorization$|password|secret", re.I)
_LONGEST_PATH = 200
_LARGEST_SHOWN = 4 * MB  # a body is parsed here on the event loop, and before its values have been counted


@dataclass(frozen=True)
class RecordRequests:
    """Middleware that counts each request and logs its end, with the `summary` that its handler left in the state."""

    app: ASGIApp
    settings: Settings
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, state = time.monotonic(), scope.setdefault("state", {})
        offered = Headers(scope=scope).get(ID_HEADER, "")
        request_id = offered if _PLAIN_ID.fullmatch(offered) else secrets.token_hex(8)
        REQUEST_ID.set(request_id)  # not reset: the task is this request's, and uvicorn logs a fault in it later
        status = 500

        async def watch(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (ID_HEADER.lower().encode(), request_id.encode())]
            await send(message)

        probe, chat = scope["path"] in _PROBES, scope["path"] in _CHATS
        if (self.settings.log_requests and not probe) or (chat and self.settings.log_chat_completion_requests):
            receive = _logging_request(scope, receive)
        if not probe:
            self.metrics.begin(state)
        try:
            await self.app(scope, receive, watch)
        finally:
            if not probe:  # by the route's pattern and never the path, or clients could add series without end
                self.metrics.end(state, getattr(scope.get("route"), "path", "none"), status)
            if not probe or status == 401:  # probes would drown the rest
                _log_end(scope, status, time.monotonic() - started, state.get("summary"))


def _log_end(scope: Scope, status: int, seconds: float, summary: Generation | str | None) -> None:
    method, path = scope["method"], _path(scope)
    fields = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
    ending = f": {summary}" if summary else ""
    if isinstance(summary, Generation):
        fields |= summary.figures()
        if (load := summary.model.engine.load) is not None:  # as of the engine's last heartbeat
            tokens = (load.total_pages - load.free_pages + load.idle_pages) * PAGE_SIZE
            fields |= {"cache_tokens": tokens, "sysmem_cache_bytes": load.tier.held}
            if load.tier.held:
                ending += f"; the cache holds {tokens} tokens, and {size_text(load.tier.held)} in system memory"
    logger.info("%s %s %d in %.2f s%s", method, path, status, seconds, ending, extra={"fields": fields})


def _path(scope: Scope) -> str:
    """The request's path, without the query, where some clients put a key."""
    return quote(scope["path"][:_LONGEST_PATH])


def _logging_request(scope: Scope, receive: Receive) -> Receive:
    headers, body = Headers(scope=scope), bytearray()
    shown = {name: value if name in _SHOWN_HEADERS else "..." for name, value in headers.items()}
    logger.info("%s %s has the headers %s", scope["method"], _path(scope), json.dumps(shown))

    async def tee() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            body.extend(message.get("body", b""))
            if body and not message.get("more_body"):
                logger.info("%s %s has the body %s", scope["method"], _path(scope), _without_secrets(body))
                body.clear()
        return message

    return tee


def _without_secrets(body: bytearray) -> str:
    """A body for the log. A download may carry a Hugging Face token, and some clients send every key they hold."""
    if len(body) > _LARGEST_SHOWN:
        return f"of {len(body)} bytes, which is too large to show"
    try:
        fields = json.loads(body)
        return json.dumps({name: "..." if _SECRET_FIELD.search(name) else value for name, value in fields.items()})
    except (ValueError, AttributeError, RecursionError):
        return f"of {len(body)} bytes, which is not a JSON object"
