"""API keys: the api_tokens.yml file, and the gate that every request passes."""

import hmac
import logging
import os
import secrets
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kodkod.errors import KodkodError
from kodkod.server import yamlfile
from kodkod.server.errors import ApiError

logger = logging.getLogger(__name__)

KEY_FILE = Path("api_tokens.yml")
OPEN_PATHS = frozenset({"/health", "/health/live", "/health/ready", "/.well-known/serviceinfo"})


@dataclass(frozen=True)
class Keys:
    api: tuple[str, ...]
    admin: tuple[str, ...]


class KeyFile:
    """The keys in a file, which is created if it is absent and read again when it changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.secrets: set[str] = set()  # every key that it has held, for the log to leave out
        if not os.path.exists(path):
            _create(path)
        self._load()

    def keys(self) -> Keys:
        if self._current_stamp() != self._stamp:
            try:
                self._load()
            except KodkodError as error:
                logger.warning("%s The previous keys stay in force.", error)
        return self._keys

    def _load(self) -> None:
        _make_private(self.path)  # at each change, since an editor may replace the file
        self._stamp = self._current_stamp()
        self._keys = _read(self.path)
        self.secrets |= {*self._keys.api, *self._keys.admin}

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ctime_ns, status.st_size


def _create(path: Path) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.write(f"api_key: '{secrets.token_hex(16)}'\nadmin_key: '{secrets.token_hex(16)}'\n")
    except OSError as error:
        raise KodkodError(
            f"{path.absolute()} cannot be created: {error.strerror}. Start kodkod in a folder that you can write to."
        ) from error


def _make_private(path: Path) -> None:
    """A file that another owns, such as a mounted secret, is theirs to share with a group."""
    with suppress(OSError):  # reading it says what is wrong
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and status.st_mode & 0o077:
            with suppress(OSError):  # a read-only mount
                path.chmod(status.st_mode & 0o700)
                logger.info("Other users could open %s, so it is now private to its owner.", path)
        if path.stat().st_mode & 0o006:
            logger.warning("Every user of this machine can open %s. Run: chmod 600 %s", path, path.absolute())


def _read(path: Path) -> Keys:
    found = {name: tuple(yamlfile.texts(node)) for name, node in yamlfile.read_entries(path)}
    keys = Keys(found.get("api_key", ()), found.get("admin_key", ()))
    if not keys.api + keys.admin:
        raise KodkodError(f"{path} has no api_key or admin_key. Add one, or delete the file and restart for new keys.")
    return keys


@dataclass(frozen=True)
class RequireKey:
    """Middleware that refuses all but the open paths without a key, so that a new route cannot be left unguarded.

    Without a file, authentication is off and every caller is the admin.
    """

    app: ASGIApp
    file: KeyFile | None
    admin_paths: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope.setdefault("state", {})
        state["admin"] = self.file is None
        if self.file is not None and scope["path"] not in OPEN_PATHS:
            keys, headers = self.file.keys(), Headers(scope=scope)
            state["admin"] = _is_among(_offered(headers, "x-admin-key", "x-api-key"), keys.admin)
            state["key"] = _offered(headers, "x-api-key").encode("latin-1")
            check = _admin_refusal if scope["path"] in self.admin_paths else _api_refusal
            if (refusal := check(headers, keys, self.file.path.name)) is not None:
                await refusal.response()(scope, receive, send)
                return
        await self.app(scope, receive, send)


def is_admin(request: Request) -> bool:
    """Whether the caller may see everything in lists, and swap the model by naming another."""
    return bool(request.state.admin)


def caller(request: Request) -> bytes:
    """The key that admitted a request. It is empty if authentication is off."""
    return bytes(getattr(request.state, "key", b""))


def _api_refusal(headers: Headers, keys: Keys, file: str) -> ApiError | None:
    if _is_among(offered := _offered(headers, "x-api-key"), keys.api + keys.admin):
        return None
    problem = "The API key is wrong" if offered else "No API key was sent"
    message = f"{problem}. Send a key from {file} in the header 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="invalid_api_key")


def _admin_refusal(headers: Headers, keys: Keys, file: str) -> ApiError | None:
    if _is_among(_offered(headers, "x-admin-key"), keys.admin):
        return None
    message = f"This route needs the admin key. Send admin_key from {file} in the header 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="admin_key_required")


def _offered(headers: Headers, *names: str) -> str:
    """The key in the first of these headers that has one, or else the bearer's."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    bearer = credentials.strip() if scheme.lower() == "bearer" else ""
    return next(filter(None, map(headers.get, names)), bearer)


def _is_among(offered: str, keys: tuple[str, ...]) -> bool:
    # A list, so that every key is compared whichever of them matches.
    matches = [hmac.compare_digest(offered.encode("latin-1"), key.encode()) for key in keys]
    return any(matches)
