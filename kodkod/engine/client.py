"""An asyncio handle on the worker process that runs the engine."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from kodkod.engine import wire
from kodkod.engine.types import EngineStats, Event, Failed, Finished, LoadOptions, ModelInfo, Request
from kodkod.errors import KodkodError

_WORKER_MODULE = "kodkod.engine.worker"
_EXIT_SECONDS = 10.0
"""How long a worker may take to exit after its socket closes, before it is killed."""

_STDERR = 2


class EngineClient:
    """One loaded model. Make it with `start`, and use it from one event loop."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self._process = process
        self._writer = writer
        self._progress = progress
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Queue[Event]] = {}
        self._questions: deque[asyncio.Future[EngineStats]] = deque()
        self._cause: str | None = None
        self._loaded: asyncio.Future[ModelInfo] = asyncio.get_running_loop().create_future()
        self._listener = asyncio.create_task(self._listen(reader))

    @classmethod
    async def start(cls, options: LoadOptions, progress: Callable[[int, int], None] | None = None) -> "EngineClient":
        """Start a worker and wait until its model can generate. Raises `KodkodError` if it cannot load."""
        client = cls(*await _connect(), progress)
        try:
            client._send(wire.Load(options, logging.getLogger("kodkod").getEffectiveLevel()))
            await client._loaded
        except BaseException:
            client._kill()
            await client.close()
            raise
        return client

    @classmethod
    async def check_room(cls, options: LoadOptions, weight_bytes: int) -> None:
        """Raises `KodkodError` if the devices are missing or too small for such weights. It reads no folder."""
        client = cls(*await _connect(), None)
        try:
            client._send(wire.CheckRoom(options, weight_bytes))
            await client._loaded  # nothing is loaded, so this ends with the worker
        except KodkodError:
            if client._process.returncode != 0:
                raise
        finally:
            await client.close()

    @property
    def info(self) -> ModelInfo:
        return self._loaded.result()

    @property
    def alive(self) -> bool:
        return self._cause is None and not self._writer.is_closing()

    def next_id(self) -> int:
        """An id for a `Request` that no other has."""
        return next(self._ids)

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[Event, None]:
        """The merged events of `requests`, until each has ended. Closing the generator cancels the rest."""
        unfinished = {request.id for request in requests}
        assert len(unfinished) == len(requests) and unfinished.isdisjoint(self._open), "ids come from next_id()"
        if not self.alive:
            cause = await self.wait_dead()
            for request in requests:
                yield Failed(request.id, cause)
            return
        queue: asyncio.Queue[Event] = asyncio.Queue()
        self._open.update(dict.fromkeys(unfinished, queue))
        try:
            self._send(wire.Submit(tuple(requests)))
            while unfinished:
                event = await queue.get()
                if isinstance(event, Finished | Failed):
                    unfinished.remove(event.id)
                yield event
        finally:
            if running := tuple(key for key in unfinished if self._open.pop(key, None) is not None):
                self._send(wire.Cancel(running))

    async def stats(self) -> EngineStats:
        """The engine's load once it has acted on everything sent so far, which may take the rest of a step."""
        if not self.alive:
            raise KodkodError(await self.wait_dead())
        answer: asyncio.Future[EngineStats] = asyncio.get_running_loop().create_future()
        self._questions.append(answer)
        self._send(wire.AskStats())
        return await answer

    async def wait_dead(self) -> str:
        """Wait until the worker has exited, and say why it did."""
        return await asyncio.shield(self._listener)

    async def close(self) -> None:
        """End the worker. Open requests get `Failed`."""
        if self.alive:
            self._cause = "The model was unloaded."
        self._writer.transport.abort()
        await self.wait_dead()

    def _send(self, command: wire.Command) -> None:
        # The transport buffers what the socket cannot take, and a thread of the worker is always reading.
        if not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        """Act on the worker's reports until it is gone, then fail everything that waits on it."""
        try:
            while True:
                (size,) = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                self._receive(pickle.loads(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except Exception as error:
            logging.getLogger(__name__).exception("A report from the engine could not be handled")
            self._cause = f"The link to the engine failed: {error!r}"
        finally:
            self._writer.transport.abort()
        try:
            status = await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        except TimeoutError:
            self._kill()
            status = await self._process.wait()
        cause = self._cause = self._cause or _describe_exit(status, loading=not self._loaded.done())
        for key, queue in self._open.items():
            queue.put_nowait(Failed(key, cause))
        self._open.clear()
        waiters: list[asyncio.Future[Any]] = [self._loaded, *self._questions]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(KodkodError(cause))
        return cause

    def _receive(self, report: wire.Report) -> None:
        match report:
            case wire.Stepped(events):
                for event in events:
                    if (queue := self._open.get(event.id)) is not None:
                        queue.put_nowait(event)
                        if isinstance(event, Finished | Failed):
                            del self._open[event.id]
            case EngineStats():
                if not (answer := self._questions.popleft()).done():
                    answer.set_result(report)
            case wire.Log(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case wire.Progress(done, total):
                if self._progress is not None:
                    self._progress(done, total)
            case ModelInfo():
                if not self._loaded.done():
                    self._loaded.set_result(report)
            case wire.Fatal(message):
                self._cause = self._cause or message


async def _connect() -> tuple[asyncio.subprocess.Process, asyncio.StreamReader, asyncio.StreamWriter]:
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_connection(sock=ours)
        try:
            return await _spawn(theirs), reader, writer
        except BaseException:
            writer.close()
            raise


async def _spawn(link: socket.socket) -> asyncio.subprocess.Process:
    """Start the worker on this process's import path, in a session that the terminal's Ctrl-C does not reach."""
    command = (sys.executable, "-P", "-m", _WORKER_MODULE, str(link.fileno()))
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    try:
        return await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=_STDERR,
            pass_fds=[link.fileno()],
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
    except OSError as error:
        raise KodkodError(f"The engine's process could not be started: {error}") from error


def _describe_exit(status: int, *, loading: bool) -> str:
    when = " while loading the model" if loading else ""
    if status == -signal.SIGKILL:
        return (
            f"The engine's process was killed{when}, most likely because the machine ran out of memory. "
            "Close other programs, or use a smaller model or cache_size."
        )
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    return f"The engine's process ended{when} with {how}. Its last output, if any, is in the log."
