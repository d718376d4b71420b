"""Compiles each new constraint in a process of its own before the engine gets it, within limits on time and memory."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from kodkod.errors import KodkodError
from kodkod.ipc.spawn import spawn
from kodkod.protocol import limits
from kodkod.protocol.types import Constraint
from kodkod.server.http.errors import ApiError
from kodkod.text.constraints import trial
from kodkod.text.constraints.compiler import Spellings, check_length

_KEPT = 16  # constraints that passed


class Trials:
    """Test-compiles constraints. Its process starts on first use, and is replaced if lost or for a new vocabulary."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(limits.GRAMMARS_AT_ONCE)
        self._process: _Process | None = None

    async def passed(self, constraint: Constraint, spellings: Spellings) -> Constraint:
        """The constraint with its translation, or else an `ApiError`. Cancelling this ends the work."""
        try:
            check_length(constraint)
            return replace(constraint, translation=await self._translation(constraint, spellings))
        except KodkodError as error:
            param = constraint.origin
            raise ApiError(400, f"{param}: {error}", param=param, code="invalid_constraint") from error
        except OSError as error:
            fate = "gave no answer in time" if isinstance(error, TimeoutError) else f"failed ({error})"
            message = f"The process that compiles constraints {fate}. Send the request again."
            raise ApiError(503, message, code="compiler_lost") from error

    async def _translation(self, constraint: Constraint, spellings: Spellings) -> str:
        if constraint not in (process := self._process_for(spellings)).passed:
            async with self._turns:
                if constraint not in (process := self._process_for(spellings)).passed:
                    process.passed[constraint] = await process.ask(constraint)
        process.passed.move_to_end(constraint)
        if len(process.passed) > _KEPT:
            process.passed.popitem(last=False)
        return process.passed[constraint]

    def _process_for(self, spellings: Spellings) -> "_Process":
        if self._process is None or not self._process.serves(spellings):
            self._process = _Process(spellings)
        return self._process


class _Process:
    """The compiling process for one vocabulary. It ends, with its forks, when the last reference to it goes."""

    def __init__(self, spellings: Spellings) -> None:
        self.passed: OrderedDict[Constraint, str] = OrderedDict()  # translations, least recently used first
        self._spellings = spellings
        self._orders, theirs = socket.socketpair()
        self._orders.setblocking(False)
        with theirs, _as_file(spellings) as vocabulary:
            self._process = spawn(
                trial.__name__,
                channel=theirs.fileno(),
                stdin=vocabulary,
                stdout=subprocess.DEVNULL,
                # glibc would reserve 64 MB at a time for a thread, and the limit on memory counts what is reserved.
                env={**os.environ, "MALLOC_ARENA_MAX": "1"},
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._orders)

    def serves(self, spellings: Spellings) -> bool:
        if spellings is not self._spellings and spellings == self._spellings:
            self._spellings = spellings  # which spares the next comparison
        return spellings is self._spellings and self._stop.alive and self._process.poll() is None

    async def ask(self, constraint: Constraint) -> str:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        verdict = bytearray()
        with ours:
            try:
                with theirs, _as_file((constraint, limits.GRAMMAR_SECONDS, limits.GRAMMAR_MEMORY)) as order:
                    socket.send_fds(self._orders, [b"."], [theirs.fileno(), order])
                # A process that is stopped or starved uses no CPU time, so its own timer never ends it.
                async with asyncio.timeout(limits.GRAMMAR_PATIENCE):
                    while not verdict.endswith(trial.END):
                        if not (piece := await asyncio.get_running_loop().sock_recv(ours, limits.MB)):
                            raise ConnectionError("it ended early")
                        verdict += piece
            except (TimeoutError, BlockingIOError):
                self._stop()
                raise
        if verdict.startswith(trial.FAULT):
            raise KodkodError(verdict[1:-1].decode())
        return verdict[1:-1].decode()


@contextmanager
def _as_file(value: object) -> Iterator[int]:
    """A descriptor from which `value` can be unpickled. Unlike a pipe, it never makes the writer wait."""
    with open(os.memfd_create("kodkod"), "w+b") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        file.seek(0)
        yield file.fileno()


def _stop(process: subprocess.Popen[bytes], orders: socket.socket) -> None:
    orders.close()
    if process.returncode is None:  # otherwise its id may be another's by now
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
