"""Who is calling, and the gates that follow from it: one in front of all routes, and one that each route carries."""

import hmac
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kodkod.server.http.body import has_body
from kodkod.server.http.dialect import error_response
from kodkod.server.http.errors import ApiError
from kodkod.server.http.keys import KEY_FILE, KeyFile, Keys

OPEN_PATHS = frozenset({"/health", "/health/live", "/health/ready", "/.well-known/serviceinfo"})
OPEN_PATHS |= {"/", "/api/version"}  # by which clients know Ollama
OPEN_PATHS |= {"/api/extra/version"} | {
    f"/api/{version}/{name}"
    for version in ("v1", "latest")
    for name in ("info/version", "model", "config/soft_prompt", "config/soft_prompts_list")
}
_OPEN_WITHOUT_BODY = "/api/extra/abort"  # SillyTavern sends it so, with no key. It then names nothing to stop

_HOW = "in the header 'Authorization: Bearer KEY'"


@dataclass(frozen=True)
class _Caller:
    """What a request's valid keys allow. A wrong key beside them changes nothing."""

    key: str  # the first right one; empty if there is none, or authentication is off
    may_use: bool
    may_change: bool
    is_admin: bool


_ANYONE = _Caller("", may_use=True, may_change=True, is_admin=True)
_STRANGER = _Caller("", may_use=True, may_change=False, is_admin=False)  # on an open path


@dataclass(frozen=True)
class RequireKey:
    """Middleware that refuses all but the open paths without a key, so that a new route cannot be left unguarded.

    Without a file, authentication is off and every caller is the admin.
    """

    app: ASGIApp
    file: KeyFile | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        if self.file is None:
            state["caller"] = _ANYONE
        elif _is_open(scope):
            state["caller"] = _visitor(Headers(scope=scope), self.file)
        else:
            try:
                state["caller"] = _identify(Headers(scope=scope), self.file.keys())
            except ApiError as refusal:
                await error_response(scope, refusal)(scope, receive, send)
                return
        await self.app(scope, receive, send)


async def require_api_key(request: Request) -> None:
    """A dependency of each route for any key. TabbyAPI does not take x-admin-key for these either."""
    if not request.state.caller.may_use:
        raise _key_refusal("This route does not read x-admin-key")


async def require_admin_key(request: Request) -> None:
    """A dependency of each admin route, so it holds however the router came to match the path."""
    if not request.state.caller.may_change:
        message = f"This route needs the admin key. Send admin_key from {KEY_FILE} {_HOW}."
        raise ApiError(401, message, code="admin_key_required")


def is_admin(request: Request) -> bool:
    """Whether the caller may see everything in lists, and swap the model by naming another."""
    return bool(request.state.caller.is_admin)


def has_key(request: Request) -> bool:
    """Whether the caller of an open route could use the others too."""
    return request.state.caller is not _STRANGER


def caller(request: Request) -> bytes:
    """The key that let the request in, whichever header held it. Empty if authentication is off."""
    return str(request.state.caller.key).encode()


def _is_open(scope: Scope) -> bool:
    if scope["path"] == _OPEN_WITHOUT_BODY:
        return not scope["query_string"] and not has_body(Headers(scope=scope))
    return scope["path"] in OPEN_PATHS


def _visitor(headers: Headers, file: KeyFile) -> _Caller:
    """The caller on an open path, where a wrong key is as good as none."""
    if "authorization" in headers or "x-api-key" in headers:
        with suppress(ApiError):
            if (known := _identify(headers, file.keys())).may_use:
                return known
    return _STRANGER


def _identify(headers: Headers, keys: Keys) -> _Caller:
    """The caller that the headers' keys identify. Raises `ApiError` unless one of them is valid."""
    credentials = (value.partition(" ") for value in headers.getlist("authorization"))
    bearers = [text.strip() for scheme, _, text in credentials if scheme.lower() == "bearer"]
    as_admin, as_api, every = headers.getlist("x-admin-key"), headers.getlist("x-api-key"), keys.api + keys.admin
    using = _right(as_api + bearers, every)
    if right := _right(as_admin, keys.admin) + using:
        may_change = bool(_right(as_admin + bearers, keys.admin))
        return _Caller(right[0], bool(using), may_change, is_admin=right[0] in keys.admin)
    if not every:
        message = f"No key works, because {KEY_FILE} is missing or damaged. The server's log says how to mend it."
        raise ApiError(401, message, code="invalid_api_key")
    raise _key_refusal("The API key is wrong" if any(as_admin + as_api + bearers) else "No API key was sent")


def _key_refusal(problem: str) -> ApiError:
    return ApiError(401, f"{problem}. Send a key from {KEY_FILE} {_HOW}.", code="invalid_api_key")


def _right(offered: list[str], keys: tuple[str, ...]) -> list[str]:
    """The keys that were offered, in the order of `offered`. Every key is compared, whichever of them matches."""
    return [key for text in offered for key in keys if hmac.compare_digest(text.encode("latin-1"), key.encode())]
