"""Which web pages may call the server."""

from collections.abc import Collection
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kodkod.server.http.dialect import error_response
from kodkod.server.http.errors import ApiError


def guard_origins(app: FastAPI, configured: Collection[str], keys_required: bool) -> None:
    """Add the CORS middleware. Where keys are required any page may try, since it can do nothing without one."""
    allowed = [origin.rstrip("/").lower() for origin in configured] or (["*"] if keys_required else [])
    app.add_middleware(
        CORSMiddleware,
        allow_origins=allowed,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After"],
        allow_credentials=True,
        allow_private_network=True,
    )
    if "*" not in allowed:
        app.add_middleware(_RefuseOthers, allowed=allowed)


@dataclass(frozen=True)
class _RefuseOthers:
    """Middleware that refuses other origins. CORS only hides the reply: any page's POST could unload the model."""

    app: ASGIApp
    allowed: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None or origin in self.allowed:
            await self.app(scope, receive, send)
            return
        message = f"Pages from {origin[:100]} may not call this server. Add it to allowed_origins under network."
        await error_response(scope, ApiError(403, message, code="origin_not_allowed"))(scope, receive, send)
