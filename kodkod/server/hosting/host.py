"""The one model being served: loading, swapping, unloading when idle, and loading it again if its worker dies.

Requests and changes take turns, first come first served. A request's turn lasts only until it holds a lease on the
model. A change waits in its turn for the leases to end, so whoever comes later sees the changed model.
"""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar

from kodkod.checkpoint.versions import Version, has_changed, version_of
from kodkod.engine.process.client import EngineClient
from kodkod.errors import KodkodError
from kodkod.server.hosting.served import ModelMetadata, ModelToLoad, ServedModel, report
from kodkod.server.http.drain import STOPPING, stopping
from kodkod.server.http.errors import ApiError, as_api_error
from kodkod.system.progress import progress_bar

logger = logging.getLogger(__name__)

FIRST_DELAY = 1.0
LONGEST_DELAY = 60.0  # also how long a worker must live for the delay to start over
_LOAD_ATTEMPTS = 3  # for a model whose files change while it loads

_UNLOADED = "The model was unloaded."

_Kind = Literal["draft", "model"]
LoadProgress = Callable[[_Kind, int, int], None]  # which model is loading, its parts that are done, and all its parts
_Chooser = Callable[[ServedModel | None], ModelToLoad | None]  # shown the loaded model in its turn, it may name another
Loras = Sequence[tuple[str, float]]  # names and scalings
Result = TypeVar("Result")


class ModelHost:
    def __init__(self) -> None:
        self.model: ServedModel | None = None
        self.starting = True  # the start-up model, if there is one, has not been loaded yet
        self.out_of_memory: str | None = None  # the start-up model's error, until a model has been loaded
        self.changed_at = datetime.now(UTC)
        self.deaths = 0  # of engines that were in use
        self.failed_restarts = 0  # since an engine last started
        self._closed = False
        self._asleep = False  # the engine was stopped on purpose, and the next request starts it
        self._engine: EngineClient | None = None  # the latest, which must be gone before the next takes memory
        self._joining: asyncio.Task[EngineClient] | None = None  # a load that waits for other machines
        self._queue = asyncio.Lock()
        self._change: asyncio.Task[Any] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._leases: set[object] = set()
        self._unleased = asyncio.Event()
        self._used_at = time.monotonic()
        self._restart_delay = FIRST_DELAY

    @property
    def problem(self) -> str | None:
        """Why the server is unhealthy. Anyone may read this, so the cause goes only to the log."""
        if self.model is None:
            return "The model is still loading." if self.starting else None
        return None if self._asleep or self.model.engine.alive else "The engine has stopped and is being restarted."

    def current(self) -> ServedModel:
        """The loaded model, for its tokenizer, template and settings. Its engine may not be running."""
        if self.model is None:
            self._check_healthy()
            message = "No model is loaded. Load one with POST /v1/model/load, or start the server with one."
            if self.out_of_memory:
                message = (
                    f"No model is loaded. {self.out_of_memory} Then load it with POST /v1/model/load, or start again."
                )
            raise ApiError(503, message, code="model_not_loaded")
        return self.model

    async def lease(self, choose: _Chooser, held: ExitStack) -> ServedModel:
        """A running model. Until `held` closes, only an unload or a change that skips the queue takes it away."""
        if self.model is None or self._joining is not None:
            self._check_healthy()
        async with self._turn():
            if (target := choose(self.model)) is not None:
                with as_api_error(400, "model", code="model_load_failed"):
                    await self._swap(target, None)
            elif self._asleep and self.model is not None:
                with as_api_error(503, "model", code="model_load_failed"):
                    await self._commit(self._wake())
            self._check_healthy()
            model, lease = self.current(), object()
            self._leases.add(lease)
            held.callback(self._release, lease)
            return model

    async def load(self, choose: _Chooser, progress: LoadProgress | None = None, skip_queue: bool = False) -> None:
        """Load the model that `choose` names, or else restart the loaded one if it is stopped. Raises `KodkodError`."""
        if skip_queue or self.problem:
            self._stop_joining()
        if skip_queue and (target := choose(self.model)) is not None:
            await asyncio.to_thread(ModelMetadata.of, target)  # no reply is cut for a model that cannot load
            self._revoke_leases()  # or a change that waits for them would hold up the queue
        async with self._turn():
            if (target := choose(self.model)) is not None:
                if skip_queue:
                    self._revoke_leases()
                await self._swap(target, progress)
            elif self.model is not None and not self.model.engine.alive:
                await self._commit(self._wake(progress))

    async def unload(self) -> None:
        """Unload the model. Running requests fail at once, and loads that were asked for earlier still happen first."""
        if self.starting or not (self._queue.locked() or self._change in self._tasks):
            self.current()
        self._stop_joining()
        self._forget()
        async with self._turn():  # with no wait before it, so that a later load is not undone
            self._forget()
            await self._stop_engine(_UNLOADED)

    async def set_loras(self, loras: Loras, skip_queue: bool = False) -> None:
        """Replace the adapters. On a `KodkodError` the previous ones stay."""

        async def change() -> None:
            if self._asleep:
                await self._wake(loras=loras)
                return
            read = _version_of(self.current(), loras)
            model = self.current().with_loras(loras, read)
            await model.engine.set_adapters(model.settings.load_options(model.folder).adapters)
            self.model = self.current().with_loras(loras, read)  # its template may have been switched meanwhile
            self._used_at = time.monotonic()

        if skip_queue:
            self._revoke_leases()
        async with self._turn():
            self.current()
            self._check_healthy()
            if skip_queue:
                self._revoke_leases()
            await self._wait_for_leases()
            await self._commit(change())

    def detach(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run `work` even if whoever asked for it leaves. It ends with the host."""
        task = asyncio.create_task(work, context=contextvars.Context())  # so without that request's id
        if self._closed:
            task.cancel()
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def close(self) -> None:
        self.model, self.starting, self._closed = None, False, True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stop_engine(STOPPING)

    def _check_healthy(self) -> None:
        if self._closed:
            raise stopping()
        if problem := self.problem:
            raise ApiError(503, f"{problem} Try again when /health answers 200.", code="model_not_ready")

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, KodkodError | ApiError):
            logger.error("A change of the model failed", exc_info=error)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._queue:
            if self._change is not None and not self._change.done():
                await asyncio.wait([self._change])
            yield

    async def _commit(self, change: Coroutine[Any, Any, None]) -> None:
        """Run a change, within a turn. If the caller leaves, the change goes on and the next turn waits for it."""
        self._change = task = self.detach(change)
        await asyncio.wait([task])
        if task.cancelled():
            raise stopping()
        task.result()

    def _release(self, lease: object) -> None:
        self._leases.discard(lease)
        self._used_at = time.monotonic()
        self._unleased.set()

    def _revoke_leases(self) -> None:
        self._leases.clear()
        self._unleased.set()

    async def _wait_for_leases(self) -> None:
        if self._leases:
            logger.info("A change of the model is waiting for %d open requests to end", len(self._leases))
        while self._leases:
            self._unleased.clear()
            await self._unleased.wait()

    async def _swap(self, target: ModelToLoad, progress: LoadProgress | None) -> None:
        """Replace the model. If the new one fails to load, the old one stays, asleep."""

        async def change() -> None:
            self._asleep = True
            loaded, engine = await self._start_one_version(metadata, progress)
            self._serve(loaded.served_by(engine))
            report(self.current())

        try:
            metadata = await asyncio.to_thread(ModelMetadata.of, target)
            await self._wait_for_leases()
            await self._commit(change())
        except KodkodError as error:
            if not self.starting:
                logger.error("%s was not loaded. %s", target.name, error)
            raise

    async def _wake(self, progress: LoadProgress | None = None, loras: Loras | None = None) -> None:
        model = self.current()
        read = _version_of(model, loras or ())
        loras = model.settings.loras if loras is None else loras
        known = ModelMetadata(model.with_loras(loras, read).target, model.tokenizer, model.template, model.suggested)
        loaded, engine = await self._start_one_version(known, progress)
        if loaded is known:  # its template may have been switched meanwhile
            self._serve(replace((self.model or model).with_loras(loras, read), engine=engine))
        else:
            self._serve(loaded.served_by(engine))
            report(self.current())

    async def _start_one_version(
        self, metadata: ModelMetadata, progress: LoadProgress | None
    ) -> tuple[ModelMetadata, EngineClient]:
        """An engine, and a metadata of the very files that it loaded: the given one, unless they have changed."""
        name = metadata.target.name

        async def outdated() -> bool:
            return await asyncio.to_thread(has_changed, metadata.target.version)

        for _ in range(_LOAD_ATTEMPTS):
            if await outdated():
                logger.info("The files of %s have changed, so all of them are read again", name)
                metadata = await asyncio.to_thread(ModelMetadata.of, metadata.target)
            try:
                engine = await self._start_engine(metadata.target, progress)
            except KodkodError:
                if not await outdated():
                    raise
            else:
                if not await outdated():
                    return metadata, engine
                await self._stop_engine(_UNLOADED)
        raise KodkodError(f"The files of {name} keep changing while it loads. Load it when they have been written.")

    async def _start_engine(self, target: ModelToLoad, progress: LoadProgress | None) -> EngineClient:
        await self._stop_engine(f"The model was unloaded to make way for {target.name}.")
        logger.info("Loading %s", target.name)
        options = target.settings.load_options(target.folder)
        kinds: list[_Kind] = ["draft", "model"] if options.draft and options.draft.folder else ["model"]
        with progress_bar("Loading", terminal_only=True) as bar:

            def advance(done: int, total: int) -> None:
                if progress is not None:
                    progress(kinds[0], done, total)
                if kinds[0] == "model":
                    self._joining = None
                    bar(done, total)
                elif done == total:
                    kinds.pop(0)

            loading = EngineClient.start(options, advance)
            self._engine = await (self._join(loading) if target.settings.tensor_parallel_remote_ranks else loading)
        logger.info("%s", self._engine.info.summary)
        return self._engine

    async def _join(self, loading: Coroutine[Any, Any, EngineClient]) -> EngineClient:
        """Wait for a load with remote ranks. They may never come, so until weights load, an admin can end the wait."""
        self._joining = task = asyncio.create_task(loading)
        try:
            return await task
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) is not None and not own.cancelling():
                raise KodkodError("The wait for the ranks on other machines was ended by another change.") from None
            raise
        finally:
            self._joining = None

    def _stop_joining(self) -> None:
        if self._joining is not None and not self.starting:
            self._joining.cancel()

    def _serve(self, model: ServedModel) -> None:
        self.model, self._asleep, self.starting, self._used_at = model, False, False, time.monotonic()
        self.out_of_memory, self.failed_restarts = None, 0
        self.detach(self._restart_if_dead(model.engine))
        if model.settings.idle_unload_seconds:
            self.detach(self._sleep_when_idle(model.engine, model.settings.idle_unload_seconds))

    async def _stop_engine(self, cause: str) -> None:
        self._revoke_leases()
        if self._engine is not None:
            await self._engine.close(cause)

    def _forget(self) -> None:
        model, self.model = self.model, None
        self._revoke_leases()
        if model is not None:
            logger.info("Unloading %s", model.name)
            self.detach(model.engine.close(_UNLOADED))

    def _relies_on(self, engine: EngineClient) -> bool:
        return self.model is not None and self.model.engine is engine and not self._asleep

    async def _sleep_when_idle(self, engine: EngineClient, seconds: float) -> None:
        while self._relies_on(engine):
            left = seconds if self._leases else self._used_at + seconds - time.monotonic()
            await asyncio.sleep(min(max(left, 0), LONGEST_DELAY))
            async with self._turn():
                if self._relies_on(engine) and not self._leases and time.monotonic() >= self._used_at + seconds:
                    logger.info("Unloading %s after %g idle seconds", self.current().name, seconds)
                    self._asleep = True
                    await self._stop_engine("The model was unloaded while idle.")

    async def _restart_if_dead(self, engine: EngineClient) -> None:
        started = time.monotonic()
        cause = await engine.wait_dead()
        if time.monotonic() - started > LONGEST_DELAY or not self._relies_on(engine):
            self._restart_delay = FIRST_DELAY
        self.changed_at = datetime.now(UTC)
        if self._relies_on(engine):
            self.deaths += 1
        while self._relies_on(engine):
            logger.error("%s Restarting the engine in %.0f s.", cause, self._restart_delay)
            await asyncio.sleep(self._restart_delay)
            self._restart_delay = min(2 * self._restart_delay, LONGEST_DELAY)
            async with self._turn():
                try:
                    if self._relies_on(engine):
                        await self._commit(self._wake())
                except (KodkodError, OSError) as error:
                    cause = str(error)
                    self.failed_restarts += 1


def _version_of(model: ServedModel, loras: Loras) -> Version:
    return version_of(*(model.settings.lora_dir / name for name, _ in loras))
