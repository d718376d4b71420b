"""Letting the requests under way finish before the server stops, and turning new ones away meanwhile."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from starlette.types import ASGIApp, Receive, Scope, Send

from kodkod.server.http.dialect import error_response
from kodkod.server.http.errors import ApiError

logger = logging.getLogger(__name__)

STOPPING = "The server is stopping."


def stopping() -> ApiError:
    return ApiError(503, f"{STOPPING} Send the request again.", code="server_stopping")


class Drain:
    """Counts the open requests that do work, which are the POSTs."""

    def __init__(self) -> None:
        self._open = 0
        self._stop: Callable[[], None] | None = None

    @property
    def begun(self) -> bool:
        return self._stop is not None

    def begin(self, seconds: float, stop: Callable[[], None]) -> None:
        """Call `stop` once no request is open, after `seconds`, or at once if the drain has begun already."""
        at_once = self.begun or not self._open
        self._stop = stop
        if at_once:
            stop()
        else:
            logger.info("Stopping once %d open requests have ended, or in %g seconds", self._open, seconds)
            asyncio.get_running_loop().call_later(seconds, stop)

    def shut(self) -> None:
        """Turn new requests away and fail the probes, for a server that is stopping already."""
        self._stop = self._stop or (lambda: None)

    def count(self, change: int) -> None:
        self._open += change
        if self._stop is not None and not self._open:
            self._stop()


@dataclass(frozen=True)
class AdmitUntilDrain:
    """Middleware that refuses POSTs during a drain. The port stays open, to say why and to answer probes."""

    app: ASGIApp
    drain: Drain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self.app(scope, receive, send)
        elif self.drain.begun:  # hang up, so that the retry can reach another replica
            await error_response(scope, replace(stopping(), hang_up=True))(scope, receive, send)
        else:
            self.drain.count(1)
            try:
                await self.app(scope, receive, send)
            finally:
                self.drain.count(-1)
