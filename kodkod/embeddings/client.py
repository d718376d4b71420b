"""An asyncio handle on the process that runs an embedding model, a reranker, or both."""

import asyncio
import importlib.metadata
import itertools
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kodkod.embeddings.folder import check_embedding_folder, is_reranker
from kodkod.embeddings.messages import (
    CancelEmbedding,
    Embed,
    Embedded,
    EmbedderReady,
    LoadEmbedder,
    Outcome,
    QueryTooLong,
    Score,
    Scored,
    Turn,
)
from kodkod.errors import KodkodError
from kodkod.ipc.parent import Child, Connection, Role, connect

_EMBEDDER = Role("kodkod.embeddings.worker", "embedder", "a smaller embedding model")
_DEVICES = ("cpu", "cuda", "auto")
_OLDEST_LIBRARY = 6  # earlier releases run the code that a local folder names

_PATIENCE = 30.0  # seconds without a sign of life
_TURN_PATIENCE, _CPU_TURN_PATIENCE = 120.0, 1800.0  # with work, but without finishing a turn


class Embedder(Child):
    """The loaded models. Make it with `start`, and use it from one event loop."""

    _loaded: asyncio.Future[EmbedderReady]

    def __init__(self, connection: Connection, stall_timeout: float | None) -> None:
        super().__init__(connection, stall_timeout)
        self._stall_timeout = stall_timeout
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[Outcome]] = {}

    @classmethod
    async def start(
        cls, folder: Path, device: str, stall_timeout: float | None = None, beside: tuple[Path, str] | None = None
    ) -> "Embedder":
        """Load an embedding model or a reranker on cpu, cuda or auto, and `beside` it one of the other kind. Raises
        `KodkodError` if it cannot."""
        orders = [await asyncio.to_thread(_order, *each) for each in ((folder, device), beside) if each]
        if len({order.reranks for order in orders}) < len(orders):
            raise KodkodError(f"{orders[0].folder} and {orders[1].folder} are of one kind. Unload them, and load one.")
        embedder = cls(await connect(_EMBEDDER), stall_timeout)
        await embedder._load(tuple(orders))
        return embedder

    @property
    def dimensions(self) -> int:
        return self._loaded.result().dimensions

    async def embed(self, texts: Sequence[str]) -> Embedded:
        """A vector for each text, in order. Raises `KodkodError` if the model fails on them or is gone."""
        embedded: Embedded = await self._answer(Embed(next(self._ids), tuple(texts)))
        return embedded

    async def score(self, query: str, documents: Sequence[str], most: int | None = None) -> Scored | QueryTooLong:
        """The reranker's score for each document, of which `most` tokens count. Raises `KodkodError` likewise."""
        scored: Scored | QueryTooLong = await self._answer(Score(next(self._ids), query, tuple(documents), most))
        return scored

    async def close(self, cause: str = "The embedding model was unloaded.") -> None:
        await super().close(cause)

    async def _answer(self, job: Embed | Score) -> Any:
        self._answers[job.id] = answer = await self._ask(job)
        try:
            return await answer
        finally:
            del self._answers[job.id]
            if answer.cancelled():
                self._send(CancelEmbedding(job.id))

    def _receive(self, report: EmbedderReady | Turn) -> None:
        if isinstance(report, EmbedderReady):
            self._patience = self._stall_timeout or _PATIENCE
            if not self._loaded.done():
                self._loaded.set_result(report)
        elif (answer := self._answers.get(report.id)) is not None and not answer.done():
            if isinstance(report.outcome, KodkodError):
                answer.set_exception(report.outcome)
            elif report.outcome is not None:
                answer.set_result(report.outcome)

    def _allowance(self) -> float | None:
        if not self._answers:
            return super()._allowance()
        return self._stall_timeout or (_CPU_TURN_PATIENCE if self._loaded.result().on_cpu else _TURN_PATIENCE)


def _order(folder: Path, device: str) -> LoadEmbedder:
    if (chosen := device.strip().lower()) not in _DEVICES:
        raise KodkodError(f"embeddings_device is '{device}', but it must be one of: {', '.join(_DEVICES)}.")
    _check_library()
    check_embedding_folder(folder)
    return LoadEmbedder(folder.absolute(), chosen, is_reranker(folder))


def _check_library() -> None:
    try:
        version = importlib.metadata.version("sentence-transformers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version is None or int(version.partition(".")[0]) < _OLDEST_LIBRARY:
        state = "is not installed" if version is None else f"is too old at {version}"
        command = shlex.join([sys.executable, "-m", "pip", "install", f"sentence-transformers>={_OLDEST_LIBRARY}"])
        raise KodkodError(f"Embeddings need sentence-transformers, which {state}. Run: {command}")
