"""The embedding model and the reranker being served. They share a process, which is replaced if it dies or stalls."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kodkod.checkpoint.versions import Version, has_changed, version_of
from kodkod.embeddings.client import Embedder
from kodkod.embeddings.folder import is_reranker
from kodkod.errors import KodkodError
from kodkod.server.http.errors import ApiError, as_api_error

logger = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 1.0, 60.0  # seconds before a restart
_ADVICE = "Set embedding_model_name in config.yml, or call POST /v1/model/embedding/load."


class _Wanted(NamedTuple):
    folder: Path
    device: str


@dataclass(frozen=True)
class EmbeddingModel:
    """A loaded embedding model or reranker."""

    folder: Path
    device: str
    embedder: Embedder
    created: int
    version: Version  # of its files, as they were before the load

    @property
    def name(self) -> str:
        return self.folder.name


class EmbeddingHost:
    def __init__(self, stall_timeout: float | None) -> None:
        self._stall_timeout = stall_timeout
        self.model: EmbeddingModel | None = None
        self.reranker: EmbeddingModel | None = None
        self.failure: str | None = None  # why the configured embedding model is missing
        self.reranker_failure: str | None = None
        self._queue = asyncio.Lock()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def loaded(self) -> list[EmbeddingModel]:
        return [each for each in (self.model, self.reranker) if each is not None]

    @property
    def problem(self) -> str | None:
        if all(each.embedder.alive for each in self.loaded):
            return None
        return f"The {'embedding model' if self.model else 'reranker'} has stopped and is being restarted."

    def current(self) -> EmbeddingModel:
        if self.model is None:
            raise ApiError(503, f"No embedding model is loaded. {self.failure or _ADVICE}", code="model_not_loaded")
        return self.model

    def either(self) -> EmbeddingModel:
        """The embedding model, or else the reranker."""
        return self.model or self.reranker or self.current()

    async def running(self) -> EmbeddingModel:
        """The model, once any load has finished. Its process is restarted if it has died."""
        async with self._queue:
            await self._revive(self.current())
            return self.current()

    async def running_reranker(self) -> EmbeddingModel | None:
        """The same for the reranker, or None if none was asked for."""
        async with self._queue:
            if self.reranker is not None:
                await self._revive(self.reranker)
            elif self.reranker_failure:
                raise ApiError(503, f"No reranker is loaded. {self.reranker_failure}", code="model_not_loaded")
            return self.reranker

    async def load(self, folder: Path, device: str) -> None:
        """Replace the embedding model, or the reranker if `folder` holds one. On a `KodkodError` nothing changes."""
        async with self._queue:
            await self._load([_Wanted(folder, device)])

    async def load_configured(self, model: Path | None, reranker: Path | None, device: str) -> None:
        """Load both, or whichever can be. The server is of use without them, so a failure is only noted."""
        async with self._queue:
            if model and reranker and is_reranker(reranker) and not is_reranker(model):
                with suppress(KodkodError):  # each is then tried alone, to find the one at fault
                    return await self._load([_Wanted(model, device), _Wanted(reranker, device)])
            if model:
                self.failure = await self._failure_to_load(_Wanted(model, device), "embedding model")
            if reranker:
                self.reranker_failure = await self._failure_to_load(_Wanted(reranker, device), "reranker")

    async def unload(self) -> None:
        async with self._queue:
            self.reranker_failure = None
            await self.close()

    async def close(self) -> None:
        self._stop_keeping()
        loaded, self.model, self.reranker = self.loaded, None, None
        if loaded:
            await loaded[0].embedder.close()

    def _stop_keeping(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            self._keeper = None

    async def _keep(self) -> None:
        """Restart the process whenever it dies. No request would, since none is sent to a server whose probes fail."""
        while True:
            embedder, delay = self.either().embedder, _FIRST_DELAY
            cause = await embedder.wait_dead()
            while self.either().embedder is embedder:
                logger.error("%s Restarting the embedding model in %.0f s.", cause, delay)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)
                try:
                    async with self._queue:
                        await self._revive(self.either())
                except (ApiError, OSError) as error:
                    cause = str(error)

    async def _revive(self, model: EmbeddingModel) -> None:
        if not model.embedder.alive:
            with as_api_error(503, code="model_load_failed"):
                await self._load([])

    async def _failure_to_load(self, wanted: _Wanted, what: str) -> str | None:
        try:
            if what == "reranker" and wanted.folder.is_dir() and not is_reranker(wanted.folder):
                raise KodkodError(
                    f"{wanted.folder} holds no cross-encoder. Set rerank_model_name to one, such as "
                    "cross-encoder/ms-marco-MiniLM-L6-v2. A language model reranks if it is the model_name."
                )
            await self._load([wanted])
        except KodkodError as error:
            logger.error("The %s was not loaded. %s", what, error)
            return str(error)
        return None

    async def _load(self, changes: Sequence[_Wanted]) -> None:
        """Start a process with these models, and with the loaded one of the other kind, and then end the last one."""
        previous = {bool(reranks): each for reranks, each in enumerate((self.model, self.reranker)) if each}
        before = {reranks: _Wanted(each.folder, each.device) for reranks, each in previous.items()}
        asked = {is_reranker(each.folder): each for each in changes}
        stale = any(has_changed(each.version) for reranks, each in previous.items() if reranks in asked)
        if (wanted := before | asked) == before and not stale and self.problem is None:
            return
        # A model's modules have folders of their own.
        versions = {reranks: version_of(folder, *folder.glob("*/")) for reranks, (folder, _) in wanted.items()}
        for reranks, (folder, _) in wanted.items():
            logger.info("Loading the %s %s", "reranker" if reranks else "embedding model", folder.name)
        (folder, device), *others = wanted.values()
        embedder = await Embedder.start(folder, device, self._stall_timeout, *others)
        if changed := [wanted[reranks].folder.name for reranks, version in versions.items() if has_changed(version)]:
            await embedder.close()
            raise KodkodError(f"The files of {changed[0]} changed while it loaded. Load it again.")
        now = int(time.time())
        loaded = {reranks: EmbeddingModel(*each, embedder, now, versions[reranks]) for reranks, each in wanted.items()}
        self.model, self.reranker = loaded.get(False), loaded.get(True)
        self.failure = None if self.model else self.failure
        self.reranker_failure = None if self.reranker else self.reranker_failure
        if changes:
            self._stop_keeping()
            self._keeper = asyncio.create_task(self._keep(), context=contextvars.Context())
        for each in previous.values():
            await each.embedder.close()
