"""Letting in only the ranks that know the server's secret. Each side proves it to the other, and neither sends it.

The server opens with `_MARK` and a random number. The rank answers with `_MARK`, a number of its own, and its proof for
the two. The server closes with its own proof, or with zeros if the rank's was wrong.
"""

import hmac
import logging
import os
import re
import secrets
import selectors
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kodkod.engine.parallel.channel import TICK
from kodkod.errors import KodkodError
from kodkod.system.files import read_start, shut_out_others, write_whole

logger = logging.getLogger(__name__)

PROOF_SECONDS = 10.0

_MARK = b"kodkod rank 1\n"
_SIZE = 32  # bytes of a random number, and of a proof
_ANSWER = len(_MARK) + 2 * _SIZE
_SECRET = re.compile(rb"[\w+/=.-]{32,1024}")  # whoever sees a proof can try guesses at it
_MOST_WAITING = 64
_MOST_NAMED = 16  # machines whose connections the log mentions


def server_secret(path: Path) -> bytes:
    """The server's secret. Its file is created if it is absent."""
    if not os.path.lexists(path):
        try:
            with suppress(FileExistsError):  # another server in this folder was quicker
                write_whole(path, f"{secrets.token_hex(_SIZE)}\n", mode=0o600, replace=False)
        except OSError as error:
            raise KodkodError(
                f"{path.absolute()} cannot be created: {error.strerror}. "
                "Name a place that you can write to under tensor_parallel_secret_file."
            ) from error
    return read_secret(path)


def read_secret(path: Path) -> bytes:
    if not os.path.lexists(path):
        raise KodkodError(
            f"{path.absolute()} does not exist, and joining needs the server's secret. The server creates that file "
            "when it first waits for ranks. Copy it here, or name its copy with --tensor-parallel-secret-file."
        )
    if not _SECRET.fullmatch(secret := read_start(path, 2048).strip()):
        raise KodkodError(
            f"{path.absolute()} must hold one secret of 32 to 1024 letters, digits and _+/=.- signs. "
            "Delete the server's file to get a new one, and copy that to each machine that joins."
        )
    shut_out_others(path)
    return secret


def introduce(link: socket.socket, secret: bytes) -> None:
    """Prove a rank's secret. Raises OSError if the server may yet take it, and `KodkodError` if it never will."""
    link.settimeout(PROOF_SECONDS)
    if _receive(link, len(_MARK)) != _MARK:
        raise KodkodError("What answers there is no kodkod of this version. Give the server's tensor_parallel_address.")
    numbers = _receive(link, _SIZE) + secrets.token_bytes(_SIZE)
    link.sendall(_MARK + numbers[_SIZE:] + _proof(secret, b"rank", numbers))
    if not hmac.compare_digest(_receive(link, _SIZE), _proof(secret, b"server", numbers)):
        raise KodkodError("The server has another secret. Copy its tensor_parallel_secret_file to this machine.")


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := link.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += part
    return data


def _proof(secret: bytes, side: bytes, numbers: bytes) -> bytes:
    return hmac.digest(secret, side + numbers, "sha256")


@dataclass
class _Caller:
    machine: str
    number: bytes = field(default_factory=lambda: secrets.token_bytes(_SIZE))
    since: float = field(default_factory=time.monotonic)
    answer: bytes = b""


class Admission:
    """Admits those that prove the secret. It hears all callers at once, so that a silent one holds up nobody."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._listener, self._secret = listener, secret
        self._waiting: dict[socket.socket, _Caller] = {}  # oldest first
        self._named: set[str] = set()
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def poll(self) -> tuple[socket.socket, str] | None:
        """A connection that has proved the secret, and its machine. It waits at most a tick."""
        ready = {key.fileobj for key, _ in self._selector.select(TICK)}
        for link, caller in list(self._waiting.items()):
            if link in ready and self._hear(link, caller):
                return link, caller.machine
            if link in self._waiting and time.monotonic() - caller.since > PROOF_SECONDS:
                self._drop(link, "it stayed silent")
        if self._listener in ready:
            self._accept()
        return None

    def close(self) -> None:
        for link in self._waiting:
            link.close()
        self._selector.close()

    def _accept(self) -> None:
        try:
            link, (machine, _) = self._listener.accept()
        except OSError:
            return
        link.setblocking(False)
        self._waiting[link] = caller = _Caller(machine)
        self._selector.register(link, selectors.EVENT_READ)
        with suppress(OSError):  # the next read shows it
            link.send(_MARK + caller.number)
        if len(self._waiting) > _MOST_WAITING:
            [(busiest, _)] = Counter(each.machine for each in self._waiting.values()).most_common(1)
            oldest = next(other for other, each in self._waiting.items() if each.machine == busiest)
            self._drop(oldest, "too many were waiting")

    def _hear(self, link: socket.socket, caller: _Caller) -> bool:
        part = b""
        with suppress(OSError):
            part = link.recv(_ANSWER - len(caller.answer))
        caller.answer += part
        if not part:  # as a rank does that has tired of waiting, and will call again
            self._drop(link, None)
        elif not _MARK.startswith(caller.answer[: len(_MARK)]):
            self._drop(link, "it did not come from 'kodkod join' of this version")
        elif len(caller.answer) == _ANSWER:
            numbers = caller.number + caller.answer[len(_MARK) : -_SIZE]
            right = hmac.compare_digest(caller.answer[-_SIZE:], _proof(self._secret, b"rank", numbers))
            with suppress(OSError):
                link.send(_proof(self._secret, b"server", numbers) if right else bytes(_SIZE))
            if right:
                self._forget(link)
                return True
            self._drop(link, "it has another secret")
        return False

    def _drop(self, link: socket.socket, reason: str | None) -> None:
        machine = self._forget(link).machine
        link.close()
        if reason and machine not in self._named and len(self._named) < _MOST_NAMED:
            self._named.add(machine)
            logger.warning("A connection from %s was dropped, since %s.", machine, reason)

    def _forget(self, link: socket.socket) -> _Caller:
        self._selector.unregister(link)
        return self._waiting.pop(link)
