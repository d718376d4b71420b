"""The log's line for each request, and the request itself where the settings ask for it."""

import json
import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kodkod.server.settings import Settings

logger = logging.getLogger(__name__)

_SHOWN_HEADERS = ("user-agent", "content-type", "accept", "origin", "host")  # any other may hold a secret


@dataclass(frozen=True)
class LogRequests:
    """Middleware that logs a line as each request ends, with the `summary` that its handler left in the state."""

    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":  # probes would drown the rest
            await self.app(scope, receive, send)
            return
        started, status, state = time.monotonic(), 500, scope.setdefault("state", {})

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        chat = scope["path"] == "/v1/chat/completions"
        if self.settings.log_requests or (chat and self.settings.log_chat_completion_requests):
            receive = _logging_request(scope, receive)
        try:
            await self.app(scope, receive, watch)
        finally:
            summary = f": {state['summary']}" if state.get("summary") else ""
            elapsed = time.monotonic() - started
            logger.info("%s %s %d in %.2f s%s", scope["method"], quote(scope["path"]), status, elapsed, summary)


def _logging_request(scope: Scope, receive: Receive) -> Receive:
    headers, body = Headers(scope=scope), bytearray()
    shown = {name: value if name in _SHOWN_HEADERS else "..." for name, value in headers.items()}
    logger.info("%s %s has the headers %s", scope["method"], quote(scope["path"]), json.dumps(shown))

    async def tee() -> Message:
        message = await receive()
        if message["type"] == "http.request":
            body.extend(message.get("body", b""))
            if body and not message.get("more_body"):
                logger.info("%s %s has the body %s", scope["method"], quote(scope["path"]), _without_token(body))
        return message

    return tee


def _without_token(body: bytearray) -> str:
    """A download may carry a Hugging Face token."""
    try:
        fields = json.loads(body)
        return json.dumps({name: "..." if name == "token" else value for name, value in fields.items()})
    except (ValueError, AttributeError, RecursionError):
        return f"of {len(body)} bytes, which is not a JSON object"
