"""Quotas for open requests: places in the queue, and memory for their bodies and for replies not yet read."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kodkod.protocol import limits
from kodkod.server.http.errors import ApiError
from kodkod.settings.schema import Settings

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

PIECE = 2**16
"""Bytes handed to a connection at a time. It would buffer any amount, for as long as its client stays."""

_LARGE_AT_ONCE = 2


@dataclass
class _Quota:
    """A shared limit. It admits until it is full, not only what fits, so small claims cannot starve a large one."""

    size: int
    exempt: int
    refusal: str
    used: int = 0


@dataclass
class Claim:
    """One request's part of a quota."""

    _quota: _Quota
    amount: int = 0

    def resize(self, amount: int) -> None:
        quota = self._quota
        if quota.used >= quota.size and amount > max(self.amount, quota.exempt):
            raise ApiError(429, quota.refusal, code="server_busy")
        quota.used += amount - self.amount
        self.amount = amount


@dataclass(frozen=True)
class Claims:
    """One request's claims on every quota. They are given back when the request ends."""

    places: Claim
    body: Claim
    reply: Claim
    _large_turns: asyncio.Semaphore

    async def work(self, job: Callable[[], Result]) -> Result:
        """Run `job` on a thread. Parsing and tokenizing take many times a body's size, so large ones take turns."""
        if self.body.amount <= limits.SMALL:
            return await run_in_threadpool(job)
        async with self._large_turns:
            return await run_in_threadpool(job)


def claims_of(scope: Scope) -> Claims:
    claims: Claims = scope["state"]["claims"]
    return claims


def log_silent_reader() -> None:
    logger.warning("A reply was dropped, because its client read nothing for %g seconds.", limits.SEND_PATIENCE)


class LimitRequests:
    """Middleware that gives each request its `Claims`, and bounds the size and the pace of what it sends and reads."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._largest = settings.max_body_mb * limits.MB
        self._large_turns = asyncio.Semaphore(_LARGE_AT_ONCE)
        queued, later = settings.max_queued_requests, "Send the request again later"
        self._quotas = (
            _Quota(queued, 0, f"The queue is full, at {queued} replies. {later}, or raise max_queued_requests."),
            _Quota(limits.BODIES_HELD * self._largest, limits.SMALL, f"Too many large requests are open. {later}."),
            _Quota(limits.REPLIES_HELD, limits.SMALL, f"Too many large replies are waiting to be read. {later}."),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        places, body, reply = map(Claim, self._quotas)
        scope.setdefault("state", {})["claims"] = Claims(places, body, reply, self._large_turns)
        try:
            await self._app(scope, _Upload(scope, receive, body, self._largest), _in_pieces(send))
        finally:
            for claim in (places, body, reply):
                claim.resize(0)


class _Upload:
    """A `receive` that raises `ApiError` once the body is too large or too slow."""

    def __init__(self, scope: Scope, receive: Receive, claim: Claim, largest: int) -> None:
        self._receive, self._claim, self._largest = receive, claim, largest
        self._declared = int(Headers(scope=scope).get("content-length", 0))  # the HTTP parser has checked it
        self._started = time.monotonic()
        self._complete = False

    async def __call__(self) -> Message:
        if self._complete:
            return await self._receive()
        if self._declared > self._largest:
            raise self._too_large(hang_up=False)  # it is read and dropped, so that its sender sees the reply
        behind = time.monotonic() - self._started - self._claim.amount / limits.SLOWEST_UPLOAD
        try:
            async with asyncio.timeout(limits.BODY_PATIENCE - max(behind, 0)):
                message = await self._receive()
        except TimeoutError:
            problem = f"The body stopped, or came too slowly, after {self._claim.amount} bytes. Send it again."
            raise ApiError(408, problem, code="body_timeout", hang_up=True) from None
        if (size := self._claim.amount + len(message.get("body", b""))) > self._largest:
            raise self._too_large(hang_up=True)  # it may never end
        try:
            self._claim.resize(size)
        except ApiError as error:
            raise replace(error, hang_up=not self._declared) from None
        self._complete = not message.get("more_body")
        return message

    def _too_large(self, *, hang_up: bool) -> ApiError:
        problem = f"The body is larger than {self._largest // limits.MB} MB. Send less, or raise max_body_mb."
        return ApiError(413, problem, code="body_too_large", hang_up=hang_up)


def _in_pieces(send: Send) -> Send:
    """A `send` that paces a whole reply by its reader, and cuts it short if that stalls. Streams pace themselves."""

    async def paced(message: Message) -> None:
        if message.get("more_body") or len(body := message.get("body", b"")) <= PIECE:
            await send(message)
            return
        try:
            for end in range(PIECE, len(body) + PIECE, PIECE):
                async with asyncio.timeout(limits.SEND_PATIENCE):
                    await send({**message, "body": body[end - PIECE : end], "more_body": end < len(body)})
        except TimeoutError:
            log_silent_reader()

    return paced
