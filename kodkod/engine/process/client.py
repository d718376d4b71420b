"""An asyncio handle on the worker process that runs the engine."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from dataclasses import dataclass

from kodkod.engine.process import messages
from kodkod.errors import KodkodError
from kodkod.ipc.parent import Child, Connection, Role, connect
from kodkod.protocol.types import Adapter, EngineStats, Event, Failed, Finished, LoadOptions, ModelInfo, Request

_ENGINE = Role("kodkod.engine.process.worker", "engine", "a smaller model or cache_size")
_INTERRUPTED = "The model's LoRA adapters were being changed, which ended this request. Send it again."


@dataclass(frozen=True)
class _Change:
    """A `SetAdapters` that has not been answered."""

    adapters: tuple[Adapter, ...]
    earlier: tuple[int, ...]  # the requests that were open when it was sent
    done: asyncio.Future[None]


class EngineClient(Child):
    """One loaded model. Make it with `start`, and use it from one event loop."""

    _loaded: asyncio.Future[ModelInfo]

    def __init__(
        self, connection: Connection, options: LoadOptions, progress: Callable[[int, int], None] | None
    ) -> None:
        super().__init__(connection, options.stall_timeout)
        self.adapters = options.adapters  # those that the worker last said it applies
        self._progress = progress
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Queue[Event]] = {}
        self._questions: deque[asyncio.Future[EngineStats]] = deque()
        self._changes: deque[_Change] = deque()

    @classmethod
    async def start(cls, options: LoadOptions, progress: Callable[[int, int], None] | None = None) -> "EngineClient":
        """Start a worker and wait until its model can generate. Raises `KodkodError` if it cannot load.

        `progress(done, total)` counts the parts of any draft model, and then starts again with the model's.
        """
        client = cls(await connect(_ENGINE), options, progress)
        await client._load(options)
        return client

    @classmethod
    async def check_room(cls, options: LoadOptions, weight_bytes: int) -> None:
        """Raises `KodkodError` if the devices are missing or too small for such weights. It reads no folder."""
        client = cls(await connect(_ENGINE), options, None)
        try:
            client._send(messages.CheckRoom(options, weight_bytes))
            await client._loaded  # nothing is loaded, so this ends with the worker
        except KodkodError:
            if client._process.returncode != 0:
                raise
        finally:
            await client.close()

    @property
    def info(self) -> ModelInfo:
        return self._loaded.result()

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
            self._send(messages.Submit(tuple(requests)))
            while unfinished:
                event = await queue.get()
                if isinstance(event, Finished | Failed):
                    unfinished.remove(event.id)
                yield event
        finally:
            if running := tuple(key for key in unfinished if self._open.pop(key, None) is not None):
                self._send(messages.Cancel(running))

    async def stats(self) -> EngineStats:
        """The engine's load once it has acted on everything sent so far, which may take the rest of a step."""
        answer: asyncio.Future[EngineStats] = await self._ask(messages.AskStats())
        self._questions.append(answer)
        return await answer

    async def set_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """Replace all adapters, without reading the model again. Open requests get `Failed`; later ones wait.

        On a `KodkodError`, the previous adapters stay. Cancelling the caller does not stop the change, whose outcome
        then shows in `adapters`.
        """
        done = await self._ask(messages.SetAdapters(adapters))
        self._changes.append(_Change(adapters, tuple(self._open), done))
        await done

    def _allowance(self) -> float | None:
        """Only a load or a change of adapters is timed here, since the worker times its own steps."""
        return self._slow_work if self._changes else super()._allowance()

    def _receive(self, report: messages.WorkerReport) -> None:
        match report:
            case messages.Stepped(events):
                for event in events:
                    if (queue := self._open.get(event.id)) is not None:
                        queue.put_nowait(event)
                        if isinstance(event, Finished | Failed):
                            del self._open[event.id]
            case EngineStats():
                if not (answer := self._questions.popleft()).done():
                    answer.set_result(report)
            case messages.Adapted():
                self._settle(self._changes.popleft(), report)
            case messages.LoadStep(done, total):
                if self._progress is not None:
                    self._progress(done, total)
            case ModelInfo():
                if not self._loaded.done():
                    self._loaded.set_result(report)

    def _settle(self, change: _Change, outcome: messages.Adapted) -> None:
        if outcome.restarted:
            self._fail(change.earlier, _INTERRUPTED)
        if outcome.refusal is None:
            self.adapters = change.adapters
        if change.done.cancelled():
            if outcome.refusal is not None:
                logging.getLogger(__name__).warning("%s", outcome.refusal)
        elif outcome.refusal is None:
            change.done.set_result(None)
        else:
            change.done.set_exception(KodkodError(outcome.refusal))

    def _fail(self, keys: Iterable[int], cause: str) -> None:
        for key in keys:
            if (queue := self._open.pop(key, None)) is not None:
                queue.put_nowait(Failed(key, cause))

    def _abandon(self, cause: str) -> None:
        self._fail(tuple(self._open), cause)
        super()._abandon(cause)
