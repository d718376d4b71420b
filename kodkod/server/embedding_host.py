"""The one embedding model being served."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from kodkod.embeddings.client import Embedder
from kodkod.errors import KodkodError
from kodkod.server.errors import ApiError
from kodkod.server.versions import Version, has_changed, version_of

logger = logging.getLogger(__name__)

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
    def __init__(self) -> None:
        self.model: EmbeddingModel | None = None
        self.failure: str | None = None  # why the configured one is missing
        self._queue = asyncio.Lock()

    def current(self) -> EmbeddingModel:
        if self.model is None:
            raise ApiError(503, f"No embedding model is loaded. {self.failure or _ADVICE}", code="model_not_loaded")
        return self.model

    async def running(self) -> EmbeddingModel:
        """Waits for a load that is under way, and restarts a process that has died."""
        async with self._queue:
            model = self.current()
            try:
                if not model.embedder.alive:
                    await self._load(model.name, model.folder, model.device)
            except KodkodError as error:
                raise ApiError(503, str(error), code="model_load_failed") from error
            return self.current()

    async def load(self, name: str, folder: Path, device: str) -> None:
        """On a `KodkodError` the previous model stays."""
        async with self._queue:
            await self._load(name, folder, device)

    async def unload(self) -> None:
        async with self._queue:
            await self.close()

    async def close(self) -> None:
        model, self.model = self.model, None
        if model is not None:
            await model.embedder.close()

    async def _load(self, name: str, folder: Path, device: str) -> None:
        previous = self.model
        same = previous is not None and (previous.folder, previous.device) == (folder, device)
        if previous is not None and same and previous.embedder.alive and not has_changed(previous.version):
            return
        version = version_of(folder, *folder.glob("*/"))  # its modules have folders of their own
        logger.info("Loading the embedding model %s", name)
        embedder = await Embedder.start(folder, device)
        if has_changed(version):
            await embedder.close()
            raise KodkodError(f"The files of {name} changed while it loaded. Load it again.")
        self.model, self.failure = EmbeddingModel(name, folder, device, embedder, int(time.time()), version), None
        if previous is not None:
            await previous.embedder.close()
