"""API keys: the api_tokens.yml file, and the gate that every request passes."""

import hmac
import logging
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kodkod.errors import KodkodError
from kodkod.server import yamlfile
from kodkod.server.errors import ApiError

logger = logging.getLogger(__name__)

KEY_FILE = Path("api_tokens.yml")
OPEN_PATHS = frozenset({"/health"})


@dataclass(frozen=True)
class Keys:
    api: tuple[str, ...]
    admin: tuple[str, ...]

    def admit(self, offered: bytes) -> bool:
        # A list, so that every key is compared whichever of them matches.
        matches = [hmac.compare_digest(offered, key.encode()) for key in self.api + self.admin]
        return any(matches)


class KeyFile:
    """The keys in a file, which is created if it is absent and read again when it changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            _create(path)
        self._stamp = self._current_stamp()
        self._keys = _read(path)

    def keys(self) -> Keys:
        if (stamp := self._current_stamp()) != self._stamp:
            self._stamp = stamp
            try:
                self._keys = _read(self.path)
            except KodkodError as error:
                logger.warning("%s The previous keys stay in force.", error)
        return self._keys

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


def _read(path: Path) -> Keys:
    found = {name: tuple(yamlfile.texts(node)) for name, node in yamlfile.read_entries(path)}
    keys = Keys(found.get("api_key", ()), found.get("admin_key", ()))
    if not keys.api + keys.admin:
        raise KodkodError(f"{path} has no api_key or admin_key. Add one, or delete the file and restart for new keys.")
    return keys


@dataclass(frozen=True)
class RequireKey:
    """Middleware that refuses all but the open paths without a key, so that a new route cannot be left unguarded."""

    app: ASGIApp
    file: KeyFile

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = _offered_key(Headers(scope=scope))
        if scope["path"] in OPEN_PATHS or self.file.keys().admit(offered.encode("latin-1")):
            await self.app(scope, receive, send)
            return
        problem = "The API key is wrong" if offered else "No API key was sent"
        message = f"{problem}. Send a key from {self.file.path.name} in the header 'Authorization: Bearer KEY'."
        await ApiError(401, message, code="invalid_api_key").response()(scope, receive, send)


def _offered_key(headers: Headers) -> str:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key") or (credentials.strip() if scheme.lower() == "bearer" else "")
