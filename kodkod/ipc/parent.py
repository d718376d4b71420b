"""The parent's end of a worker process: starting it, its messages, and its end. `child.py` is the other end."""

import asyncio
import contextlib
import contextvars
import logging
import math
import os
import pickle
import signal
import socket
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from kodkod.errors import KodkodError, OutOfMemory
from kodkod.ipc import messages
from kodkod.ipc.spawn import describe_exit, spawn_async
from kodkod.protocol.limits import LOADING_PATIENCE
from kodkod.protocol.types import EngineStats

_EXIT_SECONDS = 10.0
"""How long a worker may take to exit after its socket closes, before it is killed."""

_SLOW_WORK = 1800.0
"""The least seconds that a load may take from one report to the next. Disks and compilers can be slow."""

_GROUP_POLLS = 60
_TICK = 0.25  # silence is counted in these, so that a server that was suspended does not blame its worker


class Role(NamedTuple):
    """A kind of worker."""

    module: str
    name: str  # in messages, after "the"
    smaller: str  # what takes less memory


class Connection(NamedTuple):
    role: Role
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Child(ABC):
    """A worker that loads something and then serves it, and is killed if it stalls. Use it from one event loop."""

    def __init__(self, connection: Connection, stall_timeout: float | None) -> None:
        self._role, self._process, reader, self._writer = connection
        self.load: EngineStats | None = None  # as of the latest beat
        self._cause: str | None = None
        self._out_of_memory = False
        self._silence, self._patience = 0.0, max(stall_timeout or 0, LOADING_PATIENCE)  # seconds
        self._setting = "stall_timeout"  # that raises the patience
        self._waited = 0.0  # seconds for which a report has been due
        self._slow_work = max(stall_timeout or 0, _SLOW_WORK)
        self._loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._awaited: set[asyncio.Future[Any]] = set()
        # In a context of its own, or the worker's log would carry the id of the request that started it.
        self._listener = asyncio.create_task(self._listen(reader), context=contextvars.Context())

    @property
    def alive(self) -> bool:
        return self._cause is None and not self._writer.is_closing()

    async def wait_dead(self) -> str:
        """Wait until the worker has exited, and say why it did."""
        return await asyncio.shield(self._listener)

    async def close(self, cause: str = "The model was unloaded.") -> None:
        """End the worker. Whatever is open, or is asked later, fails with `cause`."""
        if self.alive:
            self._cause = cause
        self._writer.transport.abort()
        await self.wait_dead()

    @abstractmethod
    def _receive(self, report: Any) -> None:
        """Act on a report that is neither a log record nor the worker's last word."""

    async def _ask(self, command: object) -> asyncio.Future[Any]:
        """Send a command. `_receive` must resolve the future that this returns, which fails if the worker ends."""
        if not self.alive:
            raise KodkodError(await self.wait_dead())
        self._awaited.add(answer := asyncio.get_running_loop().create_future())
        answer.add_done_callback(self._awaited.discard)
        self._send(command)
        return answer

    def _abandon(self, cause: str) -> None:
        """Fail everything that waits on the worker, which is gone."""
        for answer in self._awaited:
            if not answer.done():
                answer.set_exception(KodkodError(cause))

    def _allowance(self) -> float | None:
        """The seconds that the worker may now take for a report, whatever its signs of life. None if none is due."""
        return None if self._loaded.done() else self._slow_work

    async def _load(self, command: object) -> None:
        """Send the first command and wait for `_loaded`. If that fails or is cancelled, no process is left."""
        try:
            self._send(command)
            await self._loaded
        except BaseException:
            self._kill()
            await self.close()
            raise

    def _send(self, command: object) -> None:
        # The transport buffers what the socket cannot take, and a thread of the worker is always reading.
        if not self._writer.is_closing():
            self._writer.write(messages.frame(command))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def _watch(self) -> None:
        while self._silence < self._patience and self._waited < (self._allowance() or math.inf):
            await asyncio.sleep(_TICK)
            self._silence += _TICK
            self._waited = 0.0 if self._allowance() is None else self._waited + _TICK
        frozen = self._silence >= self._patience
        sign, setting = ("gives no sign of life", self._setting) if frozen else ("makes no progress", "stall_timeout")
        self._cause = self._cause or (
            f"The {self._role.name}'s process has stalled, and {sign}. If the machine is only busy, raise {setting}."
        )
        self._kill()
        self._writer.transport.abort()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        watcher = asyncio.create_task(self._watch())
        try:
            while True:
                (size,) = messages.HEADER.unpack(await reader.readexactly(messages.HEADER.size))
                self._silence = 0.0
                match pickle.loads(await reader.readexactly(size)):
                    case messages.Alive():
                        pass
                    case messages.Log(logger, level, text):
                        logging.getLogger(logger).log(level, "%s", text)
                    case messages.Fatal(message, out_of_memory):
                        self._cause, self._out_of_memory = self._cause or message, out_of_memory
                    case messages.Beat(patience, setting, load):
                        self._patience, self._setting, self.load = patience, setting, load
                    case report:
                        self._waited = 0.0
                        self._receive(report)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except Exception as error:
            logging.getLogger(__name__).exception("A report from the %s could not be handled", self._role.name)
            self._cause = f"The link to the {self._role.name} failed: {error!r}"
        finally:
            self._writer.transport.abort()
            watcher.cancel()
        status = await self._exit_status()
        await _end_group(self._process.pid)
        out_of_memory = self._out_of_memory or (self._cause is None and status == -signal.SIGKILL)
        subject, when = f"The {self._role.name}'s process", "" if self._loaded.done() else " while loading the model"
        cause = self._cause = self._cause or describe_exit(subject, status, self._role.smaller, when)
        if not self._loaded.done():
            self._loaded.set_exception((OutOfMemory if out_of_memory else KodkodError)(cause))
        self._abandon(cause)
        return cause

    async def _exit_status(self) -> int:
        """Wait a while for the exit. A process stuck in a driver outlasts SIGKILL, and its requests must not wait."""
        for _ in range(2):
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
            self._kill()
        logging.getLogger(__name__).error(
            "The %s's process, %d, cannot be ended. If its GPU has hung, restart the machine.",
            self._role.name,
            self._process.pid,
        )
        return -signal.SIGKILL


async def connect(role: Role) -> Connection:
    """Start a worker, in a session that the terminal's Ctrl-C does not reach."""
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as on_failure:
        reader, writer = await asyncio.open_connection(sock=ours)
        on_failure.callback(writer.close)
        level = logging.getLogger("kodkod").getEffectiveLevel()
        try:
            process = await spawn_async(role.module, level, channel=theirs.fileno(), start_new_session=True)
        except OSError as error:
            raise KodkodError(f"The {role.name}'s process could not be started: {error}") from error
        on_failure.pop_all()
    return Connection(role, process, reader, writer)


async def _end_group(worker: int) -> None:
    """Kill the ranks in a worker's process group. The worker ends them itself, unless it was killed."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        for _ in range(_GROUP_POLLS):
            os.killpg(worker, signal.SIGKILL)
            await asyncio.sleep(_TICK / 5)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(-worker, os.WNOHANG)  # in a container, orphans become this process's children
