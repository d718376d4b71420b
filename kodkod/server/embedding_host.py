"""The one embedding model being served."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from kodkod.embeddings.client import Embedder
from kodkod.errors import KodkodError
from kodkod.server.errors import ApiError

logger = logging.getLogger(__name__)

_ADVICE = "Set embedding_model_name in config.yml, or call POST /v1/model/embedding/load."


@dataclass(frozen=True)
class EmbeddingModel:
    name: str
    folder: Path
    device: str
    embedder: Embedder
    created: int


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
        if previous is not None and (previous.folder, previous.device) == (folder, device) and previous.embedder.alive:
            return
        logger.info("Loading the embedding model %s", name)
        embedder = await Embedder.start(folder, device)
        self.model, self.failure = EmbeddingModel(name, folder, device, embedder, int(time.time())), None
        if previous is not None:
            await previous.embedder.close()
