"""Rank 0's hold on the other ranks: starting or admitting them, talking to them, and ending them all if one fails."""

import contextlib
import logging
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from kodkod.engine.parallel.admission import Admission, server_secret
from kodkod.engine.parallel.channel import TICK, Channel, Silence, read_message
from kodkod.engine.parallel.launch import RankConfig, start_rank
from kodkod.engine.parallel.messages import End, Hello, RankMessage
from kodkod.errors import KodkodError, OutOfMemory
from kodkod.ipc.spawn import describe_exit
from kodkod.protocol.limits import LOADING_PATIENCE
from kodkod.version import __version__

logger = logging.getLogger(__name__)

JOIN_SECONDS = 600.0
_HELLO_SECONDS = 15.0
_EXIT_SECONDS = 10.0
_CAUSE_SECONDS = 2.0  # a collective may fail before the news of the rank that it has lost arrives

_Reply = TypeVar("_Reply")


@dataclass
class Member:
    rank: int
    machine: str  # empty for this one
    channel: Channel
    process: "subprocess.Popen[bytes] | None"
    device: str = ""

    @property
    def place(self) -> str:
        return " on ".join(filter(None, (self.device, self.machine)))

    @property
    def name(self) -> str:
        return f"Rank {self.rank} ({self.place})" if self.place else f"Rank {self.rank}"


class RankSupervisor:
    """Watches the other ranks. `on_failure` is called on whichever thread finds a fault, once they are gone."""

    def __init__(self, timeout: float, on_failure: Callable[[KodkodError], None]) -> None:
        self.members: list[Member] = []
        self.loading_patience = max(timeout, LOADING_PATIENCE)
        self._on_failure = on_failure
        self._cause: KodkodError | None = None
        self._ending, self._ended = threading.RLock(), threading.Event()
        self._timed: tuple[Callable[[], int], float, str] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._cause is not None

    def start(self, config: RankConfig) -> None:
        """Start a rank on this machine, over a socket pair that nobody else can reach."""
        with self._ending:
            self.check()
            ours, theirs = socket.socketpair()
            self._add(ours, "", start_rank(config, theirs))
        self._check_version(self.members[-1], self._next(self.members[-1], Hello))

    def admit(self, listener: socket.socket, count: int, secret_file: Path) -> None:
        """Wait for ranks of other machines. Whatever connects without the secret is dropped."""
        address, deadline = "{}:{}".format(*listener.getsockname()), time.monotonic() + JOIN_SECONDS
        advice = f"Copy {secret_file.absolute()} to each other machine, and there run: kodkod join {address} MODEL"
        wanted = len(self.members) + count
        with contextlib.closing(Admission(listener, server_secret(secret_file))) as admission:
            logger.info("Waiting for %d more rank(s). %s", count, advice)
            while len(self.members) < wanted:
                self.check()
                if time.monotonic() > deadline:
                    raise KodkodError(
                        f"Only {count - wanted + len(self.members)} of {count} remote ranks joined in "
                        f"{JOIN_SECONDS:g} s. {advice}. Or lower tensor_parallel_remote_ranks."
                    )
                if (caller := admission.poll()) is not None and (hello := _greeting(*caller)) is not None:
                    self._add(*caller, None)
                    self._check_version(self.members[-1], hello)

    def tell(self, message: RankMessage) -> None:
        self.check()
        for member in self.members:
            member.channel.send(message)

    def hear(self, kind: type[_Reply]) -> list[_Reply]:
        """The next message of each rank."""
        return [self._next(member, kind) for member in self.members]

    @contextlib.contextmanager
    def timing(self, progress: Callable[[], int], seconds: float, fault: str) -> Iterator[None]:
        """The ranks are ended with `fault` if `progress()` stays the same for so long."""
        self._timed = progress, seconds, fault
        try:
            yield
        finally:
            self._timed = None

    def check(self) -> None:
        if self._cause is not None:
            with self._ending:  # until the ranks are gone
                raise type(self._cause)(str(self._cause))

    def await_cause(self) -> None:
        self._ended.wait(_CAUSE_SECONDS)

    def end(self, cause: KodkodError, *, failed: bool = True) -> None:
        """End the other ranks. Only the first call counts, and when any returns, none of this machine's is left."""
        with self._ending:
            if self._cause is not None:
                return
            self._cause = cause
            for member in self.members:
                member.channel.close(End(str(cause)))
                if member.process is not None:
                    member.process.kill()
            for process in filter(None, (member.process for member in self.members)):
                with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
                    process.wait(_EXIT_SECONDS)
            self._ended.set()
            if failed:
                self._on_failure(cause)

    def _add(self, link: socket.socket, machine: str, process: "subprocess.Popen[bytes] | None") -> None:
        index = len(self.members)
        channel = Channel(link, partial(self._log, index), partial(self._lost, index))
        channel.patience = self.loading_patience
        self.members.append(Member(index + 1, machine, channel, process))
        channel.start()

    def _next(self, member: Member, kind: type[_Reply]) -> _Reply:
        message = member.channel.receive()
        self.check()
        if not isinstance(message, kind):
            raise KodkodError(f"{member.name} sent {type(message).__name__} where {kind.__name__} was due.")
        return message

    def _check_version(self, member: Member, hello: Hello) -> None:
        if hello.version != __version__:
            raise KodkodError(
                f"{member.name} runs kodkod {hello.version[:40]}, and the server {__version__}. "
                "Install the same version on both."
            )

    def _log(self, index: int, text: str) -> None:
        logger.warning("%s: %s", self.members[index].name, text)

    def _lost(self, index: int, outcome: End | Exception) -> None:
        if not self.ended:
            self.end(_explain(self.members[index], outcome))

    def _watch(self) -> None:
        seen, waited = None, 0.0
        while not self._ended.wait(TICK):
            if (timed := self._timed) is not None:
                progress, seconds, fault = timed
                now = progress()
                seen, waited = (timed, now), waited + TICK if seen == (timed, now) else 0.0
                # A little longer than a rank may be silent, since that names the rank.
                if waited >= seconds + _CAUSE_SECONDS:
                    self.end(KodkodError(fault))


def _greeting(link: socket.socket, machine: str) -> Hello | None:
    with contextlib.suppress(Silence, ValueError, EOFError, OSError):
        if isinstance(hello := read_message(link, lambda: _HELLO_SECONDS, longest=0), Hello):
            return hello
    logger.warning("A rank on %s did not start. See the log of 'kodkod join' there.", machine)
    link.close()
    return None


def _explain(member: Member, outcome: End | Exception) -> KodkodError:
    if isinstance(outcome, End):
        return (OutOfMemory if outcome.out_of_memory else KodkodError)(f"{member.name} stopped: {outcome.cause}")
    if isinstance(outcome, Silence):
        return KodkodError(
            f"{member.name} has stalled: it gave no sign of life for {member.channel.patience:g} s. "
            "If its machine is only busy, raise tensor_parallel_timeout."
        )
    if isinstance(outcome, ValueError):
        return KodkodError(f"{member.name} sent something that cannot be read: {outcome}.")
    if member.process is None:
        return KodkodError(f"{member.name} closed its connection. See the log of 'kodkod join' there.")
    try:
        status = member.process.wait(_CAUSE_SECONDS / 2)
    except subprocess.TimeoutExpired:
        return KodkodError(f"{member.name} closed its connection.")
    cause = describe_exit(member.name, status, "a smaller model or cache_size")
    return OutOfMemory(cause) if status == -signal.SIGKILL else KodkodError(cause)
