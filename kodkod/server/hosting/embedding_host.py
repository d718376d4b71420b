"""The one embedding model being served, whose process is replaced if it dies or stalls."""

import asyncio
import contextvars
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from kodkod.checkpoint.versions import Version, has_changed, version_of
from kodkod.embeddings.client import Embedder
from kodkod.errors import KodkodError
from kodkod.server.http.errors import ApiError, as_api_error

logger = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 1.0, 60.0  # seconds before a restart
_ADVICE = "Set embedding_model_name in config.yml, or call POST /v1/model/embedding/load."


@dataclass(frozen=True)
class EmbeddingModel:
    name: str
    folder: Path
    device: str
    embedder: Embedder
    created: int
    version: Version  # of its files, as they were before the load


class EmbeddingHost:
    def __init__(self, stall_timeout: float | None) -> None:
        self._stall_timeout = stall_timeout
        self.model: EmbeddingModel | None = None
        self.failure: str | None = None  # why the configured one is missing
        self._queue = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def problem(self) -> str | None:
        if self.model is None or self.model.embedder.alive:
            return None
        return "The embedding model has stopped and is being restarted."

    def current(self) -> EmbeddingModel:
        if self.model is None:
            raise ApiError(503, f"No embedding model is loaded. {self.failure or _ADVICE}", code="model_not_loaded")
        return self.model

    async def running(self) -> EmbeddingModel:
        """The model, once any load has finished. Its process is restarted if it has died."""
        async with self._queue:
            model = self.current()
            with as_api_error(503, code="model_load_failed"):
                if not model.embedder.alive:
                    await self._load(model.name, model.folder, model.device)
            return self.current()

    async def load(self, name: str, folder: Path, device: str) -> None:
        """Replace the embedding model. On a `KodkodError` the previous one stays."""
        async with self._queue:
            await self._load(name, folder, device)
            self._stop_keeping()
            self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())

    async def unload(self) -> None:
        async with self._queue:
            await self.close()

    async def close(self) -> None:
        self._stop_keeping()
        model, self.model = self.model, None
        if model is not None:
            await model.embedder.close()

    def _stop_keeping(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()

    async def _keep(self) -> None:
        """Restart the process whenever it dies. No request would, since none is sent to a server whose probes fail."""
        while True:
            model, delay = self.current(), _FIRST_DELAY
            cause = await model.embedder.wait_dead()
            while self.model is model:
                logger.error("%s Restarting the embedding model in %.0f s.", cause, delay)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)
                try:
                    await self.running()
                except (ApiError, OSError) as error:
                    cause = str(error)

    async def _load(self, name: str, folder: Path, device: str) -> None:
        previous = self.model
        same = previous is not None and (previous.folder, previous.device) == (folder, device)
        if previous is not None and same and previous.embedder.alive and not has_changed(previous.version):
            return
        version = version_of(folder, *folder.glob("*/"))  # its modules have folders of their own
        logger.info("Loading the embedding model %s", name)
        embedder = await Embedder.start(folder, device, self._stall_timeout)
        if has_changed(version):
            await embedder.close()
            raise KodkodError(f"The files of {name} changed while it loaded. Load it again.")
        self.model, self.failure = EmbeddingModel(name, folder, device, embedder, int(time.time()), version), None
        if previous is not None:
            await previous.embedder.close()
