"""Calls functions in child processes, so that one that crashes, hangs or kills its CUDA context stops no other."""

import faulthandler
import os
import pkgutil
import signal
import tempfile
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

from kodkod.errors import root_cause
from kodkod.ipc.blocking import BlockingChild
from kodkod.ipc.spawn import inherited_channel

_LOG_BYTES = 4000
_HANGS = 2  # in one family. Each costs the whole time limit, and a wedged driver would hang them all.


@dataclass(frozen=True)
class PoolCall:
    function: str  # "module:name", so that this process need not import it
    arguments: tuple[object, ...] = ()
    family: str = ""  # calls that are likely to hang together


@dataclass(frozen=True)
class Fault:
    kind: Literal["raised", "died", "hung", "dropped"]
    reason: str
    log: str = ""


class _Child(BlockingChild):
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        variables = {**environment, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
        super().__init__(__name__, stdout=self._log, stderr=self._log, env=variables)

    def ask(self, call: PoolCall, limit: float) -> None:
        self._log.truncate(0)
        with suppress(OSError):  # if it is dead, `answer` says so
            self.connection.send((call.function, call.arguments, limit))

    def answer(self) -> Any:
        try:
            returned, value = self.connection.recv()
        except (EOFError, OSError):
            return Fault("died", f"its process {_ending(self.exit_status())}", self.log())
        return value if returned else Fault("raised", value, self.log())

    def log(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
        return self._log.read().decode(errors="replace").strip()

    def close(self) -> None:
        super().close()
        self._log.close()


class Pool:
    """Up to `size` children. One whose call went wrong in any way is replaced, since its GPU state is unknown."""

    def __init__(self, size: int, limit: float, environment: Mapping[str, str]) -> None:
        """`limit` is in seconds, for each call."""
        self._size, self._limit, self._environment = size, limit, environment
        self._idle: list[_Child] = []
        self._busy: dict[_Child, tuple[int, float]] = {}  # the call's index and its deadline

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        children = [*self._idle, *self._busy]
        for child in children:
            child.process.kill()  # all first, as a CUDA context takes a while to go
        for child in children:
            child.close()

    def call(self, call: PoolCall) -> Any:
        return dict(self.run([call]))[0]

    def run(self, calls: Sequence[PoolCall]) -> Iterator[tuple[int, Any]]:
        """Starts the calls in order. Yields each one's index, with its result or a `Fault`, as it ends."""
        waiting, hangs = deque(enumerate(calls)), Counter[str]()
        while waiting or self._busy:
            while waiting and len(self._busy) < self._size:
                index, call = waiting.popleft()
                if call.family and hangs[call.family] >= _HANGS:
                    yield index, Fault("dropped", "not run, since others of its group hung")
                    continue
                child = self._idle.pop() if self._idle else _Child(self._environment)
                self._busy[child] = index, time.monotonic() + self._limit
                child.ask(call, self._limit)
            for index, result in self._collect():
                if isinstance(result, Fault) and result.kind == "hung":
                    hangs[calls[index].family] += 1
                yield index, result

    def _collect(self) -> Iterator[tuple[int, Any]]:
        if self._busy:
            patience = min(deadline for _, deadline in self._busy.values()) - time.monotonic()
            wait([child.connection for child in self._busy], min(max(patience, 0), 60))
        for child, (index, deadline) in list(self._busy.items()):
            if child.connection.poll():
                result = child.answer()
            elif time.monotonic() >= deadline:
                result = Fault("hung", f"no answer in {self._limit:g} s", child.log())
            else:
                continue
            if isinstance(result, Fault):
                child.close()
            else:
                self._idle.append(child)
            del self._busy[child]
            yield index, result


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _ending(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _serve(parent: Connection) -> None:
    """The program of a child: it answers calls until its parent goes away."""
    while True:
        function, arguments, limit = parent.recv()
        faulthandler.dump_traceback_later(0.95 * limit)  # shows where it hung, before the parent gives up
        try:
            reply = True, pkgutil.resolve_name(function)(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = False, root_cause(error)
        faulthandler.cancel_dump_traceback_later()
        parent.send(reply)


if __name__ == "__main__":
    faulthandler.enable()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(inherited_channel(ignored=(signal.SIGINT,))))
